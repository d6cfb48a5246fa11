# A sweep as a KubeRay job (KubeRay 1.6 or later). Put your image in both places, then:
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: selfcorrect-results
spec:
  accessModes: [ReadWriteOnce]  # Only the driver, on the head, writes results.
  resources:
    requests:
      storage: 100Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: selfcorrect
spec:
  # A pod sees its node's whole disk, and is evicted when it passes its own limit, so the budget stays well under that.
  entrypoint: selfcorrect run --preset olmo2 --engine vllm --disk-budget 400 --out /results/mlruns
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # A new attempt computes only what the volume lacks.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and keeps it in a Secret.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # The first version does not tell the driver how far the cluster can grow.
    headGroupSpec:
      serviceType: ClusterIP  # The dashboard is reached with kubectl port-forward, and not from outside.
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: head
              image: REGISTRY/selfcorrect
              # HF_TOKEN and MLFLOW_TRACKING_URI. Not in runtimeEnvYAML, which Ray logs and shows.
              envFrom:
                - secretRef:
                    name: selfcorrect
                    optional: true
              resources:
                limits:
                  cpu: "4"
                  memory: 16Gi
              volumeMounts:
                - name: results
                  mountPath: /results
          volumes:
            - name: results
              persistentVolumeClaim:
                claimName: selfcorrect-results
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            # The nodes need NVIDIA's driver 580 or later. Where NVIDIA's runtime is not their default, add
            # runtimeClassName: nvidia
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REGISTRY/selfcorrect
                resources:
                  limits:
                    cpu: "16"
                    memory: 200Gi
                    ephemeral-storage: 600Gi  # Weights are downloaded to each worker.
                    nvidia.com/gpu: "2"
                volumeMounts:
                  - name: shared-memory
                    mountPath: /dev/shm
            volumes:
              # Ray's object store may take 30% of the memory here, and vLLM's tensor parallelism needs room beside it.
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 80Gi}

"""What --with-source adds to a bundle: the user's files as they ran, and the commands that repeat the sweep."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum
from selfcorrect.report.made_sizes import making_flags
from selfcorrect.store.manifest import Manifest
from selfcorrect.store.sweep_folder import SweepFolder

SOURCE = "source"


def _as_it_ran(path: str, manifest: Manifest) -> bytes:
    """Return a file's content, or raise InputError if it has changed since the sweep ran."""
    with suppress(OSError):
        if checksum(content := Path(path).read_bytes()) == manifest.source_files.get(path):
            return content
    raise InputError(
        f"{path} is gone, or is not known to be as it was when {manifest.name} ran. Run the sweep again, which "
        "reuses its stored answers, or leave out --with-source."
    )


def source_files(manifest: Manifest) -> dict[str, bytes]:
    """Return the user's sweep file and prompt files, byte for byte as they ran, by their paths in the bundle."""
    files: dict[str, str] = {}
    if manifest.from_bundle:
        return {}
    # A built-in study is installed with selfcorrect, and is run by its name.
    is_a_study = manifest.arguments and manifest.arguments[0] != manifest.sweep_file
    if manifest.sweep_file and not is_a_study:
        files[Path(manifest.sweep_file).name] = manifest.sweep_file
    if prompts := manifest.settings.prompts:
        recorded = [Path(path) for path in manifest.source_files if path != manifest.sweep_file]
        # If no prompt file was recorded, the folder stands in, so that `_as_it_ran` refuses it.
        files |= {f"prompts/{path.name}": str(path) for path in recorded or [Path(prompts)]}
    return {f"{SOURCE}/{name}": _as_it_ran(path, manifest) for name, path in files.items()}


def commands(folder: SweepFolder, manifest: Manifest) -> Iterator[list[str]]:
    """Yield the commands that repeat the sweep where the bundle is unpacked, if any were recorded."""
    if manifest.arguments is None:
        return
    study, *options = manifest.arguments
    in_bundle = {manifest.settings.prompts: f"{SOURCE}/prompts"}
    file = f"{SOURCE}/{Path(study).name}" if study == manifest.sweep_file else study
    yield ["selfcorrect", "run", file, *(in_bundle.get(each, each) for each in options), "--name", manifest.name]
    probe, steps = ["selfcorrect", "probe", manifest.name], folder.probed_steps()
    for each in (each for each in folder.probes() if not each.automatic):
        if each.made and each.made.role == "probe":
            yield [*probe, "--make", str(each.made.size), *making_flags(each.made.settings)]
        elif not each.made:
            family = ["--family", each.family] if each.family else []
            yield [*probe, *(["--step", str(each.step)] if each.step in steps else ["--add", each.name, *family])]
    if any(each.made and each.made.role != "probe" for each in manifest.models):
        yield [*probe, "--check"]

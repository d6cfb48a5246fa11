"""Lists the works that a sweep used, as BibTeX."""

from collections.abc import Iterable, Mapping

from selfcorrect.report.paper.methods import MODELS, TRAINING
from selfcorrect.store.manifest import Manifest
from selfcorrect.studies.works import PublishedWork, works


def _entry(key: str, work: PublishedWork) -> str:
    fields = {"author": " and ".join(work.authors), "title": f"{{{work.title}}}", "year": work.year}
    fields |= {"howpublished": work.where or f"arXiv:{work.arxiv}"}
    fields |= {"eprint": work.arxiv, "archivePrefix": "arXiv"} if work.arxiv else {}
    return f"@misc{{{key},\n" + "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items()) + "}\n"


def _starts(names: Iterable[str], prefixes: Iterable[str]) -> bool:
    return any(name.startswith(tuple(prefixes)) for name in names)


def citations(manifest: Manifest) -> dict[str, list[str]]:
    """Return the keys of the works to cite, by task, MODELS and TRAINING. Starter items cite no data set."""
    cited = {
        task.name: [
            key
            for key, work in works().items()
            if _starts([task.kind], work.tasks) or (task.data != "starter" and _starts(task.data_hashes, work.files))
        ]
        for task in manifest.tasks
    }
    names, recipe = [each.name for each in manifest.models], (manifest.settings.recipe or {}).get("name")
    cited[MODELS] = [key for key, work in works().items() if _starts(names, work.models)]
    cited[TRAINING] = [key for key, work in works().items() if recipe in work.recipes]
    return cited


def bibtex(cited: Mapping[str, Iterable[str]]) -> str:
    return "\n".join(_entry(key, works()[key]) for key in sorted({key for keys in cited.values() for key in keys}))

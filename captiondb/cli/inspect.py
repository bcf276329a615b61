"""`captiondb info` and `captiondb verify`."""

from typing import Annotated, Any

from typer import Argument

import captiondb
from captiondb.cli.output import AsJson, show
from captiondb.errors import CaptionDBError
from captiondb.text import count_text, size_text

File = Annotated[str, Argument(help="A packed dataset.")]


def info(file: File, as_json: AsJson = False) -> None:
    """Print a dataset's count, size, settings, extra fields and fingerprint."""
    from captiondb.store.opening import open_store

    facts = open_store(file).info()
    lines = facts | {
        "size": size_text(facts["size"]),
        "settings": _listed(facts["settings"], "{}={}"),
        "extra_fields": _listed(facts["extra_fields"], "{} ({})"),
        "metadata": _listed(facts["metadata"], "{}"),
    }
    show(as_json, facts, "\n".join(f"{name + ':':16}{value}" for name, value in lines.items()))


def _listed(values: dict[str, Any], pattern: str) -> str:
    return ", ".join(pattern.format(*item) for item in values.items()) or "none"


def verify(file: File, as_json: AsJson = False) -> None:
    """Read every record, and name those that are damaged."""
    found = captiondb.verify(file)
    lines = [f"{file}: {problem}" for problem in found.problems]
    for position, image_id, reason in found.damaged:
        which = "" if image_id is None else f" (image_id {image_id!r})"
        lines.append(f"record {position}{which}: {reason}")
    if found.ok:
        lines.append(f"{file}: {count_text(found.count, 'record')}, all sound.")
    if not found.checksums:
        lines.append("VirTex's files have no checksums: this checked their structure only.")
    result = {"ok": found.ok, **vars(found), "damaged": [item._asdict() for item in found.damaged]}
    show(as_json, result, "\n".join(lines))
    if not found.ok:
        cause = (
            f"{len(found.damaged):,} of {found.count:,} records"
            if found.damaged
            else found.problems[0]
        )
        raise CaptionDBError(f"{file} is damaged: {cause}. Copy or pack it again.")

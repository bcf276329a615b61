"""The commands that measure a dataset: `stats` and `duplicates`."""

from typing import Annotated, Any

from loguru import logger
from typer import Argument, Option

from captiondb.cli import flags
from captiondb.cli.output import show
from captiondb.errors import CaptionDBError
from captiondb.fs.urls import shown
from captiondb.runtime.text import count_text, progress_bar

_SHOWN = 5  # of the damaged records that a warning lists
_BAR = 40
_TITLES = {
    "captions_per_image": "Captions per image",
    "caption_words": "Words per caption",
    "caption_characters": "Characters per caption",
    "width": "Width",
    "height": "Height",
    "aspect_ratio": "Width / height",
}


def stats(
    file: flags.DatasetArgument,
    pixels: Annotated[
        bool, Option("--pixels", help="Decode every image, for each channel's mean and deviation.")
    ] = False,
    tokenizer: Annotated[
        str | None, Option(help="A Hugging Face name or folder: count the captions it would cut.")
    ] = None,
    max_length: Annotated[
        int | None, Option(min=1, help="In tokens, with special ones. Default: the tokenizer's.")
    ] = None,
    as_json: flags.JsonOption = False,
) -> None:
    """Describe a dataset's captions and images."""
    from captiondb.audit.statistics import statistics
    from captiondb.store.read.opening import open_store

    store = open_store(file)
    with progress_bar("Reading", store.count) as bar:
        found = statistics(
            store, pixels=pixels, tokenizer=tokenizer, max_length=max_length, progress=bar.update
        )
    _warn_of_damage(store.name, found["damaged"])
    show(as_json, found, "\n\n".join("\n".join(lines) for lines in _sections(found) if lines))


def _sections(found: dict[str, Any]) -> list[list[str]]:
    captions, tokens = found["captions"], found["tokens"]
    codecs = ", ".join(f"{codec} {count:,}" for codec, count in found["codecs"].items())
    facts = {
        "file": found["file"],
        "records": f"{found['count']:,} ({found['uncaptioned']:,} without a caption)",
        "damaged": f"{len(found['damaged']):,}, left out" if found["damaged"] else None,
        "codecs": codecs or "none",
        "captions": f"{captions['count']:,}",
        "empty": _share(captions["empty"], captions["count"]),
        "repeated": _share(captions["repeated"], captions["count"])
        + f", {captions['repeated_within_image']:,} within one image",
    }
    if tokens:
        limit = f"{count_text(tokens['max_length'], 'token')} of {tokens['tokenizer']}"
        facts["cut"] = f"{_share(tokens['cut'], captions['count'])} at {limit}"
    for name, values in (found["pixels"] or {}).items():
        facts[f"pixel {name}"] = f"({', '.join(f'{value:.4f}' for value in values)})"
    # A caption's repr keeps its line breaks and escape codes off the terminal.
    repeated = [
        f"{item['count']:>10,}  {item['caption'][:80]!r}{'...' * (len(item['caption']) > 80)}"
        for item in captions["most_repeated"]
    ]
    return [
        [f"{name + ':':12}{value}" for name, value in facts.items() if value],
        *(_chart(title, found[key]) for key, title in _TITLES.items()),
        _chart("Tokens per caption", tokens and tokens["lengths"]),
        repeated and ["Most repeated captions", *repeated],
    ]


def _share(part: int, whole: int) -> str:
    percentage = f"{part / whole:.1%}" if part else "0%"
    return f"{part:,} ({'under 0.1%' if percentage == '0.0%' else percentage})"


def _chart(title: str, spread: dict[str, Any] | None) -> list[str]:
    if not spread:
        return []
    summary = (f"{name} {_number(spread[name])}" for name in ("min", "median", "mean", "max"))
    lines, bins = [f"{title}: {', '.join(summary)}"], spread["histogram"]
    tallest = max(each["count"] for each in bins)
    for each in bins if len(bins) > 1 else ():
        label = "-".join(dict.fromkeys([_number(each["low"]), _number(each["high"])]))
        bar = "#" * -(-_BAR * each["count"] // tallest)
        lines.append(f"{label:>15} {each['count']:>11,}  {bar}".rstrip())
    return lines


def _number(value: float) -> str:
    return f"{value:,.{3 if value < 10 else 1}f}".rstrip("0").rstrip(".")


def duplicates(
    file: flags.DatasetArgument,
    other: Annotated[
        str | None, Argument(help="A second dataset: report only the pictures that both have.")
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", help="Write the ids to drop from FILE, for subset --exclude."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Fail if there are any, or a record cannot be read.")
    ] = False,
    as_json: flags.JsonOption = False,
) -> None:
    """Find identical and near-identical pictures, in a dataset or between two."""
    from captiondb.audit.duplicates import check_replaceable, find_duplicates, write_list
    from captiondb.store.read.opening import open_store

    stores = [open_store(name) for name in (file, other) if name is not None]
    names = [store.name for store in stores]
    if output is not None:
        check_replaceable(output)  # before the hours of work, too
    with progress_bar("Hashing", sum(store.count for store in stores)) as bar:
        found = find_duplicates(*stores, progress=bar.update)
    for name, damaged in zip(names, found.damaged, strict=True):
        _warn_of_damage(name, [damage._asdict() for damage in damaged])

    surplus = found.ids_to_drop()
    pictures = count_text(len(surplus), "picture")
    finding = f"{names[0]} has {pictures} found " + (f"in {names[1]}" if other else "earlier in it")
    lines = [_group_text(group, names) for group in found.groups]
    lines.append(f"{finding}, in {count_text(len(lines), 'group')}." if lines else "No duplicates.")
    if output is not None:
        write_list(output, surplus)
        output = shown(output)
        lines.append(f"Wrote {count_text(len(surplus), 'id')} to {output}, for subset --exclude.")
    groups = [
        [{"file": names[member.store], "image_id": member.image_id} for member in group]
        for group in (found.groups if as_json else ())
    ]
    show(as_json, {"groups": groups}, "\n".join(lines))

    if check and surplus:
        listed = f"Give {output}" if output else "List them with -o, and give that"
        raise CaptionDBError(f"{finding}. {listed} to `captiondb subset --exclude`.")
    for name, damaged in zip(names, found.damaged, strict=True):
        if check and damaged:
            raise CaptionDBError(
                f"{name} has {count_text(len(damaged), 'damaged record')}, which the check could "
                "not compare. Copy or pack it again, or see `captiondb verify --salvage`."
            )


def _group_text(group: list[Any], names: list[str]) -> str:
    listed = [
        ", ".join(repr(member.image_id) for member in group if member.store == number)
        for number in range(len(names))
    ]
    return listed[0] if len(names) == 1 else " | ".join(map("{}: {}".format, names, listed))


def _warn_of_damage(name: str, damaged: list[dict[str, Any]]) -> None:
    if damaged:
        listed = ", ".join("record {position} ({reason})".format(**one) for one in damaged[:_SHOWN])
        logger.warning(
            "{} has {}, left out here: {}{}. See `captiondb verify`.",
            name,
            count_text(len(damaged), "damaged record"),
            listed,
            ", ..." * (len(damaged) > _SHOWN),
        )

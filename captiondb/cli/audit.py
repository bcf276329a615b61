"""The commands that measure a dataset: `stats` and `duplicates`."""

from typing import Annotated, Any

from typer import Argument, Option

from captiondb.cli import flags
from captiondb.cli.output import show
from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.urls import shown
from captiondb.runtime.messages import count_text, logger, progress_bar

_SHOWN = 5  # of the damaged records that a warning lists
_BAR = 40
_CLASSES = 20  # that a comparison lists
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
    against: Annotated[
        str | None, Option(metavar="WHOLE", help="Compare with this dataset.")
    ] = None,
    by: Annotated[
        list[str] | None, Option(help="With --against: compare the classes of this extra field.")
    ] = None,
    join: flags.JoinOption = None,
    where: flags.WhereOption = None,
    missing: flags.MissingOption = "error",
    as_json: flags.JsonOption = False,
) -> None:
    """Describe captions and images, or compare two datasets."""
    from captiondb.audit.comparison import compare
    from captiondb.audit.statistics import column_statistics, statistics
    from captiondb.columns.flags import JoinFlags

    if by and against is None:
        raise UsageError("--by compares two datasets. Name the whole with --against.")
    stores = [JoinFlags(join or (), where or (), missing).open(file)]
    if against is not None:  # The whole has the columns too, and all its records.
        stores.append(JoinFlags(join or (), (), missing).open(against))
    classes = None if against is None else compare(stores[0], stores[1], by or [])
    with progress_bar("Reading", sum(store.count for store in stores)) as bar:
        described = [
            statistics(
                store,
                pixels=pixels,
                tokenizer=tokenizer,
                max_length=max_length,
                progress=bar.update,
            )
            for store in stores
        ]
    for one in described:
        _warn_of_damage(one["file"], one["damaged"])
    found = described[0] | ({"columns": column_statistics(stores[0])} if join else {})
    if classes is None:
        sections = _sections(found)
    else:
        found["comparison"] = {"whole": described[1], **classes}
        sections = _comparison(found)
    show(as_json, found, "\n\n".join("\n".join(lines) for lines in sections if lines))


def _comparison(found: dict[str, Any]) -> list[list[str]]:
    whole, outside, keys = (found["comparison"][part] for part in ("whole", "outside", "keys"))
    facts = [
        f"subset: {found['file']}, {count_text(found['count'], 'record')}",
        f"whole:  {whole['file']}, {count_text(whole['count'], 'record')}",
        *[f"Ids of the subset that the whole lacks: {outside:,}"] * bool(outside),
    ]
    own, theirs = _means(found), _means(whole)
    means = [
        _row(name, _number(own[name]), _number(theirs[name])) for name in own if name in theirs
    ]
    return [facts, [_row("Mean", "subset", "whole"), *means], *map(_classes, keys, keys.values())]


def _means(found: dict[str, Any]) -> dict[str, float]:
    means = {title: found[key]["mean"] for key, title in _TITLES.items() if found[key]}
    if found["tokens"] and found["tokens"]["lengths"]:
        means["Tokens per caption"] = found["tokens"]["lengths"]["mean"]
    if found["pixels"]:
        means |= zip(("Red", "Green", "Blue"), found["pixels"]["mean"], strict=True)
    return means


def _classes(key: str, shares: dict[str, Any]) -> list[str]:
    classes = shares["classes"]
    rows = [
        _row(
            "(no value)" if one["value"] is None else repr(one["value"][:28]),
            f"{one['count']:,} ({one['share']:.1%})",
            f"{one['whole_count']:,} ({one['whole_share']:.1%})",
        )
        for one in classes[:_CLASSES]
    ]
    more = [f"... and {len(classes) - _CLASSES:,} more, which --json lists"] * (
        len(classes) > _CLASSES
    )
    summary = (
        f"Classes absent from the subset: {shares['absent']:,} of {len(classes):,}. "
        f"Distance between the shares: {shares['distance']:.3f}."
    )
    return [_row(f"By {key!r}", "subset", "whole"), *rows, *more, summary]


def _row(name: str, own: str, theirs: str) -> str:
    return f"{name:32}{own:>20}{theirs:>22}"


def _sections(found: dict[str, Any]) -> list[list[str]]:
    captions, tokens = found["captions"], found["tokens"]
    codecs = ", ".join(f"{codec} {count:,}" for codec, count in found["codecs"].items())
    facts = {
        "file": found["file"],
        "records": f"{found['count']:,} ({found['uncaptioned']:,} without a caption)",
        "damaged": _damage_text(found),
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
        *(_column(name, column) for name, column in found.get("columns", {}).items()),
    ]


def _column(name: str, column: dict[str, Any]) -> list[str]:
    title = f"Column {name} ({column['type']}{', per caption' * column['per_caption']})"
    values = [f"{one['count']:>10,}  {one['value']!r:.80}" for one in column["commonest"]]
    return (_chart(title, column["numbers"]) or [title]) + values


def _damage_text(found: dict[str, Any]) -> str | None:
    if not (count := len(found["damaged"])):
        return None
    if found["pixels"]:
        return f"{count:,}, left out"
    return f"at least {count:,}, left out (--pixels also checks images and extra fields)"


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
    keep: Annotated[
        str | None,
        Option(
            metavar="RULE",
            help="The copy that stays: best (undamaged, captioned, of the most detail, then of "
            "the most captions) or first. Default: best.",
        ),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Fail if there are any, or a record cannot be read.")
    ] = False,
    as_json: flags.JsonOption = False,
) -> None:
    """Find repeated pictures, in a dataset or between two."""
    from captiondb.audit.duplicates import check_replaceable, find_duplicates, write_list
    from captiondb.store.read.opening import open_store

    if keep is not None and other is not None:
        raise UsageError(
            "--keep chooses among the copies in one dataset. With two, every picture that the "
            "second has is dropped from the first, so leave it out."
        )
    stores = [open_store(name) for name in (file, other) if name is not None]
    names = [store.name for store in stores]
    if output is not None:
        check_replaceable(output)  # before the hours of work, too
    with progress_bar("Hashing", sum(store.count for store in stores)) as bar:
        found = find_duplicates(*stores, keep=keep or "best", progress=bar.update)
    for name, damaged in zip(names, found.damaged, strict=True):
        _warn_of_damage(name, [damage._asdict() for damage in damaged])

    surplus = found.ids_to_drop()
    pictures = count_text(len(surplus), "picture")
    finding = f"{names[0]} has {pictures} found " + (
        f"in {names[1]}" if other else "elsewhere in it"
    )
    lines = [_group_text(group, names) for group in found.groups]
    for number, (member, reason) in enumerate(found.kept):
        lines[number] += f"  (keep {member.image_id!r}, which {reason})"
    lines.append(f"{finding}, in {count_text(len(lines), 'group')}." if lines else "No duplicates.")
    if output is not None:
        write_list(output, surplus)
        output = shown(output)
        lines.append(f"Wrote {count_text(len(surplus), 'id')} to {output}, for subset --exclude.")
    groups = [
        [{"file": names[member.store], "image_id": member.image_id} for member in group]
        for group in (found.groups if as_json else ())
    ]
    kept = [{"image_id": member.image_id, "reason": reason} for member, reason in found.kept]
    show(as_json, {"groups": groups} | ({} if other else {"kept": kept}), "\n".join(lines))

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

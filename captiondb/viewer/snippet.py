"""`--join` and `--where` as the Python that chooses the same records, with public names alone."""

from captiondb.columns.flags import ChosenStore, Condition
from captiondb.store.base import Store

_NUMBERS = {"int", "float", "bool"}
# What `Condition.holds` does. A field of one plain type needs none of it.
_PASSES = '''
def passes(record, name, test, text_as_number=False):
    """Whether a test holds for a field of the record or of its caption, or for any item of it."""
    fields = record.extra
    if name not in fields and len(record.captions) == 1:
        fields = fields.get("captions", [{}])[0] or {}
    found = fields.get(name, [])
    for value in found if isinstance(found, list) else [found]:
        if text_as_number and isinstance(value, str):
            with suppress(ValueError):
                value = float(value)
        with suppress(TypeError):
            if test(value):
                return True
    return False


'''


def choosing_code(store: Store) -> tuple[str, str]:
    """Any definitions that the calls need, and the calls, which follow `LmdbReader(...)`."""
    if not isinstance(store, ChosenStore):
        return "", ""
    types, conditions = store.info()["extra_fields"], store.calls.conditions
    plain = [_is_plain(one, types.get(one.name, "")) for one in conditions]
    tests = " and ".join(map(_test, conditions, plain))
    definitions = "" if all(plain) else f"from contextlib import suppress\n\n{_PASSES}"
    return definitions, store.calls.text + (f".filter(lambda r: {tests})" if tests else "")


def _is_plain(condition: Condition, types: str) -> bool:
    """Whether Python can compare each of the field's values as it is."""
    both = {*types.split(" | "), type(condition.value).__name__} - {"null"}
    return both <= _NUMBERS or both == {"str"}


def _test(condition: Condition, is_plain: bool) -> str:
    name, sign, value = condition
    if not is_plain:
        as_number = ", text_as_number=True" * (type(value) in (int, float))
        return f"passes(r, {name!r}, lambda value: value {sign} {value!r}{as_number})"
    has_it = f"{name!r} in r.extra" if sign == "!=" else f"r.extra.get({name!r}) is not None"
    return f"{has_it} and r.extra[{name!r}] {sign} {value!r}"

"""Masks by name."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence

from optax_lamb._base.trees import Params
from optax_lamb._tree.paths import Path, Tree, with_paths


def exclude_by_name(*patterns: str) -> Callable[[Tree], Tree]:
    """A mask that is False where a pattern matches a leaf's path, and True elsewhere.

    Each pattern is a regular expression, searched for, with case, in each key and in the keys
    joined with `/`. So `"^scale$"` matches the scale of every Flax norm, and `"head/bias"` one
    bias. The `.value` of a Flax box is not a key.

    The mask warns if no pattern matches any leaf, and if a pattern misses a leaf only by letter
    case or underscores, as `"layer_norm"` misses `"LayerNorm_0"`.

    >>> params = {"dense": {"kernel": 1.0, "bias": 0.0}, "LayerNorm_0": {"scale": 1.0}}
    >>> optax_lamb.exclude_by_name("^bias$", "^scale$")(params)
    {'LayerNorm_0': {'scale': False}, 'dense': {'bias': False, 'kernel': True}}
    """
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`patterns` must be regular expressions, one per argument; got {patterns}: {error}"
        ) from None

    def mask(params: Tree) -> Tree:
        tree = Params(params, allow_quantized=True)
        kept = {k: not any(_matches(p, path) for p in compiled) for k, path in tree.paths.items()}
        missed = [path for name, path in tree.paths.items() if kept[name]]
        has_warned = _warn_of_near_misses(compiled, missed)
        # A match in another group of `optax.partition` counts: absent leaves still have paths.
        matches_any = any(_matches(p, path) for p in compiled for path, _ in with_paths(params))
        if compiled and missed and not matches_any and not has_warned:
            warnings.warn(
                f"`exclude_by_name` excludes nothing: none of {patterns} matches a leaf. Write "
                f"patterns for these: {_listed(missed)}.",
                stacklevel=2,
            )
        return tree.unflatten(kept)

    return mask


def _matches(pattern: re.Pattern[str], path: Path) -> bool:
    return any(pattern.search(text) for text in (*path, "/".join(path)))


def _warn_of_near_misses(patterns: Sequence[re.Pattern[str]], missed: Sequence[Path]) -> bool:
    """Warns if a pattern would match a path but for case or underscores, and says if it did."""
    warned = False
    for pattern in patterns:
        loose = re.compile(pattern.pattern, pattern.flags | re.IGNORECASE)
        with contextlib.suppress(re.error):  # Without its underscores, "_+" is no valid pattern.
            loose = re.compile(re.sub(r"\\?_", "", pattern.pattern) or "_", loose.flags)
        near = [path for path in missed if _matches(loose, tuple(x.replace("_", "") for x in path))]
        if near:
            warned = True
            warnings.warn(
                f"`exclude_by_name` pattern {pattern.pattern!r} misses {_listed(near)} only by "
                "letter case or underscores. To exclude them, spell it as they are, or start it "
                "with (?i) to ignore case.",
                stacklevel=3,
            )
    return warned


def _listed(paths: Sequence[Path], most: int = 8) -> str:
    names = ", ".join(repr("/".join(path)) for path in paths[:most])
    return names if len(paths) <= most else f"{names} and {len(paths) - most} more"

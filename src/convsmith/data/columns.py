"""Which of a table's columns hold the images, labels, groups and splits."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError, suggestion
from convsmith.data.files import IMAGE_SUFFIXES
from convsmith.data.grouping.ids import FEWEST_WORDS, is_id_column
from convsmith.data.listing import words_of
from convsmith.data.split_names import split_in, splits_of
from convsmith.tasks import Classification, task_named
from convsmith.tasks.multilabel import NO_LABEL

# Not `mask_path` or `pathology`: only a name that begins as `path2` or `path_adc` do is another channel.
_CHANNEL = re.compile(r"path(\d+|[ _-][^\s,;|]+)?")
# Headers without their spaces and punctuation, the surest first. Two of one rank are ambiguous.
_PATHS = (
    r"(image|img)?(file|filename|filepath|fname)s?|(image|img)paths?|paths",
    r"(image|img|picture|photo)s?",
    r"(image|img|file)(id|name|index)|idcode|isicid",
    r"id",
    r"name",
)
_LABELS = (
    r"label",
    r"(class|label|category)(name)?|labels|classes|target|diagnosis|dx|breed|species|finding(labels?)?",
    r"(class|label|category)(id|index|idx)|grade|level|finelabel",
)
_TRUE, _FALSE = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no", "")
_DOUBTFUL = ("-1", "-1.0")  # as CheXpert marks a finding
_MOST_SPLIT_NAMES = 12
_PREDICTED = {"id", "label", "confidence"}


class AmbiguousError(InputError):
    """The table lists images, and only the user can say by which columns."""


class NoLabelsError(InputError):
    """The table lists images, and has no labels for them."""


@dataclass(frozen=True)
class Header:
    names: list[str]  # as typed, trimmed
    options: DataOptions
    first_row: Sequence[str] = ()

    @cached_property
    def keys(self) -> list[str]:
        return [name.lower() for name in self.names]

    def _chosen(self, name: str | None) -> list[int]:
        return [i for i, key in enumerate(self.keys) if name and key == name.strip().lower()]

    def _best(self, ranks: Sequence[str], among: Sequence[int] | None = None) -> list[int]:
        bare = {i: re.sub(r"[ _.-]", "", key) for i, key in enumerate(self.keys) if among is None or i in among}
        return next((found for rank in ranks if (found := [i for i in bare if re.fullmatch(rank, bare[i])])), [])

    @cached_property
    def channels(self) -> list[int]:
        return [i for i, key in enumerate(self.keys) if _CHANNEL.fullmatch(key)] * (not self.options.path_column)

    @cached_property
    def paths(self) -> list[int]:
        """A column of file names outranks one of ids, whatever they are called."""
        if self.options.path_column or self.channels:
            return self.channels or self._chosen(self.options.path_column)
        if any(key.endswith(IMAGE_SUFFIXES) for key in self.keys):
            return []  # a row of data
        cells = zip(self.keys, self.first_row, strict=False)
        files = [i for i, (key, cell) in enumerate(cells) if key and cell.strip().lower().endswith(IMAGE_SUFFIXES)]
        files = [i for i in files if "mask" not in self.keys[i]]
        return self._best(_PATHS, files) or files or self._best(_PATHS)

    @cached_property
    def labels(self) -> list[int]:
        return self._chosen(self.options.label_column) if self.options.label_column else self._best(_LABELS)

    @property
    def likelihood(self) -> tuple[bool, bool, bool, int]:
        """How much this row looks like the header."""
        filled = sum(map(bool, self.names))
        return bool(self.paths), bool(self.labels), bool(self.channels) and filled > 1, filled

    @property
    def holds_predictions(self) -> bool:
        classes = set(self.keys) >= _PREDICTED and any(key.startswith("p_") for key in self.keys)
        return classes or self.keys[:5] == ["id", "value", "low", "high", "flag"]


class Columns:
    """Reads the rows below a header. Each has a cell for every name."""

    def __init__(self, header: Header, rows: Sequence[list[str]], place: object) -> None:
        self._header, self._rows, self._place = header, rows, place
        self._label_column: int | None = None  # once it is settled
        options, self._task = header.options, task_named(header.options.task)
        for option in ("path_column", "label_column", "group_column"):
            if (name := getattr(options, option)) and name.strip().lower() not in header.keys:
                hint = suggestion(name, filter(None, header.keys))[:300]
                raise AmbiguousError(f"{place}: --{option.replace('_', '-')}: no column '{name}'. {hint}")
        if not header.paths:
            raise InputError(f"{place}: no header row with a 'path' column. Name it with --path-column{self._listed}")
        self.paths = header.channels or [self._only(header.paths, "the images", "path")]
        self.group = self.named(options.group_column or "group")

    @property
    def _listed(self) -> str:
        return f". Its columns are: {', '.join(filter(None, self._header.names))[:300]}"

    def named(self, name: str) -> int | None:
        places = [i for i, key in enumerate(self._header.keys) if key == name.strip().lower()]
        return self._only(places, name, name) if places else None

    def _only(self, places: list[int], what: str, option: str) -> int:
        names = [self._header.names[i] for i in places]
        if len({name.lower() for name in names}) < len(names):
            raise AmbiguousError(f"{self._place}: two columns are called '{names[0].lower()}'")
        if len(names) > 1:
            choices = " or ".join(f"--{option}-column {shlex.quote(name)}" for name in names[:5])
            raise AmbiguousError(f"{self._place}: several columns may hold {what}. Add {choices}")
        return places[0]

    def _values(self, column: int) -> set[str]:
        return {row[column].lower() for row in self._rows}

    @cached_property
    def _free(self) -> list[int]:
        taken = {*self.paths, *self._header.labels, self.group}
        return [i for i, name in enumerate(self._header.names) if name and i not in taken]

    @cached_property
    def _split(self) -> tuple[int, dict[str, str]] | None:
        """The column, and what its values mean. By any name, if it holds the names of splits."""
        named = self.named("split")
        for column in self._free if named is None else [named]:
            cells, words = Counter(row[column] for row in self._rows), words_of(self._header.names[column])
            meanings = splits_of(cells) if len(cells) < _MOST_SPLIT_NAMES else {}
            known = sum(cells[value] for value, split in meanings.items() if split or not value)
            several = "train" in meanings.values() and len(set(meanings.values()) - {""}) > 1
            if column == named or (several and known > 0.8 * len(self._rows)):
                return column, meanings
            if (own := split_in(" ".join(words))) and (words[0] == "is" or len(words) == 1) and self._is_flag(column):
                if (
                    self._task.several
                    and words == ["train"]
                    and 3 * sum(cells[mark] for mark in _TRUE) < len(self._rows)
                ):
                    continue  # the vehicle
                other = "test" if own == "train" else "train"
                return column, {value: splits_of([own])[own] if value.lower() in _TRUE else other for value in cells}
        return None

    def split_of(self, row: list[str], line: int, strict: bool) -> str:
        column, meanings = self._split or (0, None)
        if meanings is not None and strict and row[column] and not meanings.get(row[column]):
            raise AmbiguousError(
                f"{self._place}, row {line}: the split is '{row[column]}', not train, val or test. "
                f"Mend the row, or remove the column '{self._header.names[column]}'"
            )
        return meanings.get(row[column], "") if meanings else ""

    def _is_flag(self, column: int) -> bool:
        return self._values(column) <= {*_TRUE, *_FALSE} and self._values(column) != {""}

    @cached_property
    def _named_ids(self) -> list[int]:
        named = (i for i in self._free if is_id_column(self._header.names[i]))
        return [i for i in named if not (self._task.several and self._is_flag(i))]  # `person` may be a label

    @cached_property
    def ids(self) -> list[int]:
        """The columns that may name a patient or a part. `group` is one, for the sake of cells that were merged."""
        repeating = [i for i in self._free if FEWEST_WORDS <= len(self._values(i) - {""}) <= len(self._rows) / 1.5]
        unmerged = [self.group] if self.group is not None and "" in self._values(self.group) else []
        return [i for i in dict.fromkeys(self._named_ids + unmerged + repeating) if i != self._label_column]

    def labels(self, lines: Sequence[int]) -> list[str]:
        task = self._task
        if self._header.labels:
            return self._of_column(self._only(self._header.labels, "the labels", "label"), lines)
        point = set(map(self.named, "xyz")) if self._header.options.crop else set()
        rest = [
            i for i in self._free if i not in {*self._named_ids, *point} and not (self._split and i == self._split[0])
        ]
        flags = [i for i in rest if self._is_flag(i)]
        if task.several and flags and not any(";" in cell for i in rest for cell in self._values(i)):
            self._refuse_strays(rest, lines)
            return [";".join(self._marks(row, flags)) or NO_LABEL for row in self._rows]
        # Where many rows have no mark, these are separate findings, and not one class each.
        if (
            len(flags) > 1
            and task is Classification
            and sum(bool(self._marks(row, flags)) for row in self._rows) > 0.8 * len(lines)
        ):
            return [self._marked(row, flags, line) for row, line in zip(self._rows, lines, strict=True)]
        if len(rest) == 1 and (len(self._values(rest[0])) <= len(self._rows) / 2 or task is not Classification):
            return self._of_column(rest[0], lines)
        error = AmbiguousError if rest else NoLabelsError
        several = ", or add --task multilabel to learn each column of 0 and 1" * (len(flags) > 1)
        raise error(f"{self._place}: no 'label' column. Name it with --label-column{several}{self._listed}")

    def _refuse_strays(self, columns: list[int], lines: Sequence[int]) -> None:
        """Or one odd cell would leave a whole label out."""
        for i in columns:
            cells = [(line, row[i]) for line, row in zip(lines, self._rows, strict=True) if row[i]]
            strays = [(line, cell) for line, cell in cells if cell.lower() not in (*_TRUE, *_FALSE)]
            if strays and 5 * sum(cell not in _DOUBTFUL for _, cell in strays) < len(cells):
                name, (line, cell) = self._header.names[i], strays[0]
                raise AmbiguousError(
                    f"{self._place}, row {line}: '{name}' is {cell[:40]}. Make each 0 or 1, or remove that column"
                )

    def _of_column(self, column: int, lines: Sequence[int]) -> list[str]:
        labels, self._label_column = [row[column] for row in self._rows], column
        if self._task.several and any(labels):
            return [label or NO_LABEL for label in labels]
        return self._single(labels, lines)

    def _single(self, labels: list[str], lines: Sequence[int]) -> list[str]:
        for label, line in zip(labels, lines, strict=True):
            if label.startswith("[") and label.endswith("]") and "," in label:
                raise AmbiguousError(f"{self._place}, row {line}: it has several labels. Add --task multilabel")
        # A spreadsheet or pandas writes 1 as 1.0 in some rows and not in others.
        distinct = set(labels)
        whole = {label: label[:-2] for label in distinct if re.fullmatch(r"-?\d+\.0", label)}
        return [whole.get(label, label) for label in labels] if distinct & set(whole.values()) else labels

    def _marks(self, row: list[str], flags: list[int]) -> list[str]:
        return [self._header.names[i] for i in flags if row[i].lower() in _TRUE]

    def _marked(self, row: list[str], flags: list[int], line: int) -> str:
        marked = self._marks(row, flags)
        if len(marked) > 1:
            raise AmbiguousError(
                f"{self._place}, row {line}: it is marked both '{marked[0]}' and '{marked[1]}'. Add --task "
                f"multilabel, or to learn one column --label-column {shlex.quote(marked[0])}"
            )
        return marked[0] if marked and marked[0].lower() not in ("unlabeled", "unlabelled") else ""

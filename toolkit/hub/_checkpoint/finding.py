"""Finding the checkpoint in a folder of a source: under a usual name, as the only one there, or in subfolders."""

import posixpath
import re

from toolkit._base.checkpoint_errors import NoWeightsError, SeveralCheckpointsError, ZeroCheckpointError
from toolkit._base.text import abridge, printable
from toolkit._base.warnings import warn_at_caller
from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._checkpoint import names
from toolkit.hub._checkpoint.shards import Checkpoint, Shard
from toolkit.hub._formats import DISTRIBUTED_METADATA, SUFFIXES, is_index_name, is_weights_name, parse_saved_json
from toolkit.hub._index import MAX_INDEX_BYTES, check_index_size, read_index
from toolkit.hub._paths import StrPath, contained_name, relative_name
from toolkit.hub._sources import Access, Source, open_source
from toolkit.hub._sources.url_prefix import UrlPrefix

# In order of preference. An index may carry a variant, as in `model.safetensors.index.fp16.json`.
_KINDS_OF_FILE = [
    *(re.compile(rf"{re.escape(suffix)}(\.\w+)?\.index(\.\w+)?\.json$", re.IGNORECASE) for suffix in SUFFIXES),
    *(re.compile(rf"{re.escape(suffix)}$", re.IGNORECASE) for suffix in SUFFIXES),
]


def candidate_names(subfolder: str | None, filename: str | None) -> list[str]:
    candidates = [relative_name("filename", filename)] if filename else names.USUAL_NAMES
    prefix = posixpath.join(relative_name("subfolder", subfolder), "")
    return [prefix + name for name in candidates]


def open_source_of(place: StrPath, access: Access, subfolder: str | None, filename: str | None) -> Source:
    return open_source(place, access, candidate_names(subfolder, filename))


def find_checkpoint(source: Source, subfolder: str | None, filename: str | None, *, warn: bool = True) -> Checkpoint:
    """The checkpoint that `filename` names, or else the folder's own. With `warn`, having several draws a warning."""
    folder = relative_name("subfolder", subfolder)
    filename = filename or source.named_file
    if filename:
        wanted = candidate_names(subfolder, filename)
        if not source.find(wanted):
            raise source.missing(wanted)
        folder, filename = posixpath.split(wanted[0])
        if filename.lower() != names.PIPELINE_INDEX:
            return _checkpoint_at(source, wanted[0])
        return _pipeline(source, folder, warn)
    try:
        entry = _find_entry(source, folder, warn)
    except MissingFileError:
        if names.PIPELINE_INDEX not in source.listing(folder):
            raise
        return _pipeline(source, folder, warn)
    return _checkpoint_at(source, entry)


def _find_entry(source: Source, folder: str, warn: bool) -> str:
    """The name of the index, or of the single file of weights."""
    usual = candidate_names(folder, None)
    if named := _named_by_config(source, folder):
        return named
    entry = source.find(usual)
    if entry:
        if warn:
            _warn_of_rivals(source, entry)
        return entry

    listing = source.listing(folder)
    for metadata in (DISTRIBUTED_METADATA, f"__0{DISTRIBUTED_METADATA}"):  # the second if each rank wrote its own
        if metadata in listing:
            return posixpath.join(folder, metadata)
    _check_not_a_raw_save(source, folder, listing)
    for kind in _KINDS_OF_FILE:
        matches = [name for name in listing if kind.search(name) and names.is_whole_checkpoint_name(name)]
        if len(matches) > 1:
            raise SeveralCheckpointsError(
                f"{source.label} has several checkpoints; choose one of {abridge(matches)} with filename="
            )
        if matches and source.find([posixpath.join(folder, matches[0])]):
            return posixpath.join(folder, matches[0])

    further_down = [name for name in source.subfolders(folder) if _holds_weights(source, posixpath.join(folder, name))]
    if names.FSDP_SUBFOLDER in further_down:
        return _find_entry(source, posixpath.join(folder, names.FSDP_SUBFOLDER), warn)
    weights = list(filter(is_weights_name, listing))
    nothing = f"{source.label} has no checkpoint: no {abridge(usual[:2])} or the like"
    # Trainer leaves its arguments in the folder of a run. Any other file here belongs to a save that lost its model.
    if set(weights) - {"training_args.bin"} or (weights and not further_down):
        raise MissingFileError(f"{nothing}, only {abridge(weights, 3)}")
    if further_down:
        choices = abridge([posixpath.join(folder, name, "") for name in further_down])
        raise SeveralCheckpointsError(f"{source.label} has its weights further down; choose {choices} with subfolder=")
    raise NoWeightsError(f"{nothing}. If the weights are further down, pass subfolder=")


def _named_by_config(source: Source, folder: str) -> str | None:
    """The weights that a config's `transformers_weights` names. To save a request, only a config on disk is read."""
    path = source.stored(posixpath.join(folder, "config.json"))
    data = path.read_bytes() if path and path.stat().st_size <= MAX_INDEX_BYTES else b""
    try:
        name = b"transformers_weights" in data and parse_saved_json(data, "config.json").get("transformers_weights")
    except CorruptFileError:  # the weights can be read without it
        return None
    if not name:
        return None
    entry = posixpath.join(folder, contained_name(str(name)) or "")
    if not source.find([entry]):
        raise MissingFileError(printable(f"{source.label} has no {name}, which its config.json names as its weights"))
    return entry


def _check_not_a_raw_save(source: Source, folder: str, listing: list[str]) -> None:
    if any(name.endswith(".distcp") for name in listing):
        raise MissingFileError(
            f"{source.label} lacks the {DISTRIBUTED_METADATA} that torch.distributed.checkpoint writes last, "
            "so its save did not finish"
        )
    points_to_a_save = names.LATEST in listing and any(
        names.ZERO_STATES.fullmatch(name)
        for tag in source.subfolders(folder)
        for name in source.listing(posixpath.join(folder, tag))
    )
    is_a_save = any(name.endswith("_optim_states.pt") or name.startswith("zero_pp_rank_") for name in listing)
    has_other_weights = any(
        is_weights_name(name) and names.is_whole_checkpoint_name(name) and not names.ZERO_STATES.fullmatch(name)
        for name in listing
    )
    if (points_to_a_save or is_a_save) and not has_other_weights:
        raise ZeroCheckpointError(
            f"{source.label} is a DeepSpeed checkpoint, whose weights are spread over its ranks' files. Convert it "
            "with DeepSpeed's own script, which it saves beside the file `latest`: python zero_to_fp32.py . OUTPUT"
        )


def _holds_weights(source: Source, folder: str) -> bool:
    return any(is_weights_name(name) or is_index_name(name) for name in source.listing(folder))


def _warn_of_rivals(source: Source, entry: str) -> None:
    rivals = rivals_in(source, entry)
    if rivals:
        warn_at_caller(
            f"{source.label} holds more than one checkpoint. Taking {printable(entry)}, as from_pretrained does, and "
            f"not {abridge(rivals)}, which may be newer. Remove the stale one, or choose with filename="
        )


def rivals_in(source: Source, entry: str) -> list[str]:
    """The checkpoints that `entry` shadows. A second save leaves them in a folder; a repo's are meant to be there."""
    if not source.is_saved_to or source.promised_hash(entry):  # with a hash, it is a snapshot in the Hub's cache
        return []
    folder, name = posixpath.split(entry)
    return [posixpath.join(folder, rival) for rival in names.rivals_of(name, source.listing(folder))]


def _checkpoint_at(source: Source, entry: str) -> Checkpoint:
    """The checkpoint that an index or a file stands for, with all of its files from one save."""
    checkpoint = _read_entry(source, entry)
    if isinstance(source, UrlPrefix):
        files = _all_files(checkpoint)
        source.pin(files)
        if len(files) > 1 and not source.cached(entry):  # the index that was read is of an earlier save
            checkpoint = _read_entry(source, entry)
            source.pin(_all_files(checkpoint))
    return checkpoint


def _all_files(checkpoint: Checkpoint) -> list[str]:
    """The names in the source of a checkpoint's index or first file, and then of the others."""
    shards = [shard.name for shard in checkpoint.shards]
    if checkpoint.is_one_file and shards[0].endswith(DISTRIBUTED_METADATA):
        shards += getattr(checkpoint.open(checkpoint.shards[0]), "data_files", [])
    return list(dict.fromkeys([*checkpoint.entries, *(posixpath.join(checkpoint.folder, name) for name in shards)]))


def _read_entry(source: Source, entry: str) -> Checkpoint:
    folder, name = posixpath.split(entry)
    if name.lower().endswith(".json"):
        label = source.label_of(entry)
        check_index_size(source.announced_size(entry), label)
        return Checkpoint.of_index(source, folder, read_index(source.fetch(entry), label), entry)
    return Checkpoint(source, folder, [Shard(shard) for shard in _files_of(name)], entries=[entry])


def _files_of(name: str) -> list[str]:
    """Only `name`, unless it is the first shard of a GGUF."""
    first = names.SHARD.fullmatch(name)
    if not (first and names.is_gguf_shard(name) and int(first["number"]) == 1):
        return [name]
    numbers = range(1, int(first["count"]) + 1)
    return [f"{first['stem']}{number:05}-of-{first['count']}{first['suffix']}" for number in numbers]


def _pipeline(source: Source, folder: str, warn: bool) -> Checkpoint:
    """The models of a diffusers pipeline as one checkpoint, in which a tensor's name starts with its component's."""
    whole = Checkpoint(source, folder, [], entries=[])
    for component in _components(source, folder):
        subfolder = posixpath.join(folder, component)
        listing = source.listing(subfolder)
        is_model = "config.json" in listing or _holds_weights(source, subfolder)  # not a tokenizer or a scheduler
        if not listing and not source.offline:
            whole.faults.append(f"{printable(component)}/ is missing, which {names.PIPELINE_INDEX} lists")
        elif is_model:
            try:
                whole.include(component, _checkpoint_at(source, _find_entry(source, subfolder, warn)))
            except SeveralCheckpointsError as error:
                raise SeveralCheckpointsError(f"{error}, and subfolder={printable(subfolder)}") from None
            except MissingFileError:
                whole.faults.append(f"{printable(component)}/ has no weights")
    return whole


def _components(source: Source, folder: str) -> list[str]:
    name = posixpath.join(folder, names.PIPELINE_INDEX)
    label = source.label_of(name)
    path = source.fetch(name)
    check_index_size(path.stat().st_size, label)
    listed = parse_saved_json(path.read_bytes(), label)
    # A component is a pair of a library and a class, or of two nulls if the pipeline was saved without it.
    components = []
    for key, value in listed.items():
        names_a_class = isinstance(value, list) and [type(part) for part in value] == [str, str]
        if names_a_class and contained_name(key) == key:
            components.append(key)
    return components

"""Checks of the ids in the data."""

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from toolkit._base.imports import transformers_in
from toolkit._base.text import abridge
from toolkit._checking.checks.problem import Problem
from toolkit._checking.data import Array, Data, fields_of
from toolkit._checking.observation import head_of
from toolkit._checking.report import NotCheckedError
from toolkit._checking.run import Run
from toolkit._checking.runner import OutOfRange
from toolkit._tracing.trainers.data import loader_of

_SAMPLED_ROWS = 2048  # of an embedding


def id_range(run: Run) -> Problem | None:
    faults = _out_of_range(run)
    if not faults:
        return None
    value, size, table, batch = faults[0]
    fields = fields_of(batch)
    name = next((name for name, values in fields.items() if (values == value).any()), None)
    if (
        table is not None
        and value < size + max((values.shape[1] for values in fields.values()), default=0)
        and (name is None or "position" in name)
    ):
        return Problem(
            f"A batch looks up row {value:,} of an embedding with {size:,} rows, most likely that of the positions. "
            "The run will crash when it meets that batch. Truncate the rows to the model's context length."
        )
    evidence = "A batch has"
    if name is not None:
        columns = [fields[name] for fields in run.data.fields if name in fields]
        count = sum(int(((values >= size) if value >= 0 else (values == value)).any(1).sum()) for values in columns)
        evidence = f"{count:,} of {sum(map(len, columns)):,} rows have"
    if table is None:
        return Problem(
            f"{evidence} a label out of range, such as {value:,}: the head's {size:,} classes are 0 to {size - 1:,}. "
            "The run will crash when it meets one. Number the classes from 0, give the head as many outputs as there "
            "are classes, and mark ignored labels with the loss's ignore_index."
        )
    return Problem(
        f"{evidence} an id out of range, such as {run.vocabulary.name(value)}: it is number {value:,}, and the "
        f"embedding has {size:,} rows. The run will crash when it meets one. Use the model's own tokenizer, and after "
        "adding tokens call model.resize_token_embeddings(len(tokenizer))."
    )


def _out_of_range(run: Run) -> list[OutOfRange]:
    try:
        _ = run.extreme_losses
    except NotCheckedError:
        if run.has_started and run.runner.out_of_range:
            return run.runner.out_of_range
        model = next(transformers_in(run.given.model), None)
        if model is None or ("input_ids", "highest") not in run.data.extremes:
            raise
        embedding, (highest, batch) = model.get_input_embeddings(), run.data.extremes["input_ids", "highest"]
        if highest >= embedding.num_embeddings:
            return [OutOfRange(int(highest), embedding.num_embeddings, embedding.weight, batch)]
        raise
    return run.runner.out_of_range


def double_bos(run: Run) -> Problem | None:
    rows, bos = run.inputs, run.vocabulary.bos
    if bos is None:
        raise NotCheckedError("no bos token is known")
    count = sum(len(ids) > 2 and ids[0] == ids[1] == bos != ids[2] for ids in rows)
    if count < (0.5 if bos == run.vocabulary.pad else 0.05) * len(rows):  # two may be left padding without a mask
        return None
    return Problem(
        f"{count:,} of {len(rows):,} rows begin with {run.vocabulary.name(bos)} twice. The model will be tuned on a "
        "start that it never sees at inference. The text already has the token, probably from the chat template: "
        "tokenize it with add_special_tokens=False."
    )


def frozen_tokens(run: Run) -> Problem | None:
    rows, lookups = run.inputs, run.observation.tokens
    first = lookups[0]
    tables = [tokens.table for tokens in lookups if np.array_equal(tokens.ids, first.ids)]  # an adapter has its own
    head, place, blank = head_of(run.runner.model), "embedding", []
    if not any(table.requires_grad for table in tables):
        blank = _untrained(run, first.table, rows)
    if not blank and head is not None and run.predicts_tokens and not any(p.requires_grad for p in head.parameters()):
        rows, place = [row.targets for row in run.rows], "output head"
        blank = _untrained(run, head.get_parameter("weight"), rows)
    count = sum(bool(np.isin(ids, blank).any()) for ids in rows) if blank else 0
    if count <= 0.01 * len(rows):
        return None
    return Problem(
        f"{count:,} of {len(rows):,} rows use tokens whose rows in the {place} are untrained and frozen: "
        f"{abridge([run.vocabulary.name(id_) for id_ in blank], 5)}. The model cannot learn to tell them apart. Train "
        "those rows: with peft, give trainable_token_indices, or name the embedding and the head in modules_to_save."
    )


def _untrained(run: Run, table: Tensor, rows: list[Array]) -> list[int]:
    """The ids in use whose rows are about 0 or the mean, as resizing leaves them, or were added since loading."""
    if not table.is_floating_point():
        return []
    vocabulary, table = run.vocabulary, table.detach()
    unused = {vocabulary.pad, *vocabulary.placeholders}
    ids = [id_ for id_ in np.unique(np.concatenate(rows)).tolist() if 0 <= id_ < len(table) and id_ not in unused]
    mean = torch.stack([part.float().sum(0) for part in table.split(_SAMPLED_ROWS)]).sum(0) / len(table)

    def spread(vectors: Tensor) -> Tensor:
        return torch.minimum(vector_norm(vectors.float() - mean, dim=1), vector_norm(vectors.float(), dim=1))

    usual = spread(table[:: 1 + len(table) // _SAMPLED_ROWS]).median()
    is_blank = torch.cat([spread(table[part]) < usual / 20 for part in torch.tensor(ids).long().split(_SAMPLED_ROWS)])
    return [id_ for id_, blank in zip(ids, is_blank.tolist(), strict=True) if blank or id_ in vocabulary.added]


def eval_overlap(run: Run) -> Problem | None:
    trainer = run.given.trainer
    if trainer is None or trainer.eval_dataset is None:
        raise NotCheckedError("there is no evaluation set")
    trained = set(run.data.fingerprints)
    if not trained:
        raise NotCheckedError("the loader does not show its rows before the collator")
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
    overlaps = []
    for name, dataset in sets.items():
        data = Data(loader_of(trainer, dataset), run.given.max_rows, fingerprint=True)
        purpose = f"evaluation ({name})" if name else "evaluation"
        run.notes.append(data.described(purpose))
        count, total = sum(row in trained for row in data.fingerprints), len(data.fingerprints)
        overlaps.append((count / max(1, total), f"{count:,} of {total:,} {purpose} rows"))
    share, evidence = max(overlaps)
    if share < 0.02:  # real data repeats a few short rows
        return None
    return Problem(
        f"{evidence} are also in the training set. The evaluation will reward memorising them, and hide overfitting. "
        "Remove duplicates before the split, and upsample after it.",
        is_error=share >= 0.1,
    )

"""`training-toolkit flops`."""

import argparse
from dataclasses import replace

from toolkit import flops, params
from toolkit._cli.building import building_a_model
from toolkit._cli.common import Answer, add_model_arguments, config_path, length
from toolkit.errors import UnsupportedModelError

SUMMARY = "parameters and FLOPs, by formula or else by tracing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--seq-len", type=length, metavar="N", help="tokens in a sequence; not for images or sound")
    passes = parser.add_mutually_exclusive_group()
    passes.add_argument("--inference", action="store_true", help="count one forward pass, and its MACs")
    passes.add_argument("--recompute", choices=["core_attn", "full_attn", "full"], help="what checkpointing runs again")
    parser.add_argument(
        "--attention",
        choices=["dense", "windowed", "causal"],
        default="dense",
        help="count every query-key pair (the default), a whole window for each query, or what the mask allows",
    )


def run(args: argparse.Namespace) -> Answer:
    config = config_path(args)
    needs_formula = args.recompute is not None or args.attention != "dense"
    try:
        count = _by_formula(config, args)
    except UnsupportedModelError as error:
        if needs_formula:
            raise UnsupportedModelError(
                f"--recompute and --attention need a formula; leave them out to trace the model ({error})"
            ) from None
        with building_a_model("toolkit.flops.trace_flops"):
            count = flops.trace_flops(config, args.seq_len, training=not args.inference)
    return Answer(str(count), count.to_dict)


def _by_formula(config: str, args: argparse.Namespace) -> flops.FlopCount:
    length = 1 if args.seq_len is None else args.seq_len
    count = flops.estimate_flops(config, length, recompute=args.recompute, attention=args.attention)
    if args.seq_len is None:  # only now is it known that the model reads text
        raise ValueError("this model's cost depends on the length of its text; pass --seq-len")
    if args.inference:
        count = replace(count, backward=0)
    return _with_whole_models_parameters(count, config) if count.language_model_only else count


def _with_whole_models_parameters(count: flops.FlopCount, config: str) -> flops.FlopCount:
    try:
        with building_a_model("toolkit.params.count_parameters"):
            whole = params.count_parameters(config)
    except UnsupportedModelError:
        remark = "The parameters are the language model's, since transformers cannot build the rest."
        return replace(count, convention=f"{count.convention} {remark}")
    convention = f"{count.convention} The parameters are the whole model's."
    return replace(count, parameters=whole.total, active_parameters=whole.active, convention=convention)

"""Putting one layer object in the places of all those that equal it, in a stand-in.

`Folding` spares the running of repeated layers. Adding adapters to them, and every walk over the model, would still
take time for each. A module that fills several places is met only once by a walk, and is still called once for each
place. That is sound only if `Folding` skips all those calls but the first, which it checks.
"""

from collections import Counter, defaultdict

from torch.nn import Module

from toolkit._backends.torch.nn import count_forward_hooks
from toolkit._tracing.layers import Settings, all_settings, containers_of_stacks, has_settings, structure


def merge_equal_layers(model: Module) -> Counter[Module]:
    """Returns, for each layer that now fills other places too, how many."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    uses = Counter(id(tensor) for _, tensor in tensors)
    repeats: Counter[Module] = Counter()
    for container in list(containers_of_stacks(model)):
        by_structure = defaultdict(list)
        # The first layer, and the last of each structure, stay themselves: `Folding` always runs those.
        for name, layer in list(container.named_children())[1:]:
            shares_tensors = any(uses[id(tensor)] > 1 for tensor in (*layer.parameters(), *layer.buffers()))
            has_hooks = any(map(count_forward_hooks, layer.modules()))
            if not shares_tensors and not has_hooks:
                by_structure[structure(layer)].append((name, layer))
        for places in by_structure.values():
            kept: dict[Module, Settings] = {}
            for name, layer in places[:-1]:
                equal = next((other for other, settings in kept.items() if has_settings(layer, settings)), None)
                if equal is None:
                    kept[layer] = all_settings(layer)
                else:
                    setattr(container, name, equal)
                    repeats[equal] += 1
    return repeats

"""Rules that look at a timeline and, only where it shows the evidence, say what to do about it.

To add a finding, write a function that takes an `Evidence` and returns a `Finding` or None, and list it in
RULES. `weights.full_state_dict` is a short one to copy: it picks rows, asks whether they are notable, claims
them, and words the cause and the remedy.

A snapshot shows less than a profile or a trace. No stack shows a module's switches, so
`checkpointing_not_running` appears as `activations`, with a word on train mode. A cycle appears as `growth`
unless there are C++ frames, and a retained graph is seen only if it grows. With only Python frames, scores
need a function or file named for attention. Unused graphs and gradients are inferred from lifetimes, so a
graph is missed if it is built between a training forward and its backward, and gradients are missed if
`model.zero_grad()` frees them. The graph of a backward with `create_graph=True` is taken for gradients, so an
inner loop of such passes can appear as `growth`. `resident_data` and `frozen_gradients` are not seen at all.
"""

from labkit.analysis.findings import allocator, inputs, leaks, sharding, step, weights
from labkit.analysis.findings.evidence import Evidence, Finding
from labkit.timeline import Timeline

# A rule passes over what an earlier one claimed, so the specific come before the general.
RULES = (
    allocator.out_of_memory,
    sharding.unsynced_gradients,
    sharding.whole_model_gathered,
    sharding.root_vocabulary,
    sharding.padded_experts,
    sharding.hybrid_outputs,
    sharding.ddp_buckets,
    sharding.frozen_gradients,
    weights.full_state_dict,
    leaks.reference_cycle,
    leaks.concatenation,
    leaks.growth,
    leaks.retained_graph,
    weights.autocast_cache,
    weights.second_weights,
    leaks.unused_graph,
    allocator.waiting_frees,
    step.unfused_flex_attention,
    step.attention_scores,
    step.logits,
    inputs.resident_data,
    inputs.unused_cache,
    inputs.evaluation_batch,
    step.foreach_temporaries,
    step.unused_gradients,
    step.gradients_in_forward,
    step.checkpointing_not_running,
    step.activations,
    allocator.reserved_over_allocated,
)
# A report lists higher priorities first, and then larger findings first. Any other kind has priority 0.
_PRIORITY = {
    "out_of_memory": 4,
    "reference_cycle": 3,
    "growth": 2,
    "concatenation": 2,
    "unused_gradients": 1,
    "reserved_over_allocated": -1,
}


def findings(timeline: Timeline) -> list[Finding]:
    run = Evidence(timeline)
    found = filter(None, [rule(run) for rule in RULES])
    return sorted(found, key=lambda finding: (_PRIORITY.get(finding.kind, 0), finding.bytes), reverse=True)

"""The built-in phases of a rank's time."""

STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER = "startup", "data", "forward", "backward", "optimizer"
COMMUNICATION, CHECKPOINT, EVALUATION = "communication", "checkpoint", "evaluation"
COMPILE, CUDA_GRAPH, OTHER = "compile", "cuda_graph", "other"
PHASES = (
    *(STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER, CUDA_GRAPH),
    *(COMMUNICATION, CHECKPOINT, EVALUATION, COMPILE, OTHER),
)


def in_order(by_phase: dict[str, float]) -> dict[str, float] | None:
    """Our own phases as they occur in a step, and then the job's by name."""
    order = [*PHASES, *sorted(by_phase.keys() - set(PHASES))]
    return {phase: by_phase[phase] for phase in order if phase in by_phase} or None

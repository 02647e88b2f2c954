"""The built-in phases of a rank's time."""

STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER = "startup", "data", "forward", "backward", "optimizer"
COMMUNICATION, CHECKPOINT, EVALUATION = "communication", "checkpoint", "evaluation"
COMPILE, CUDA_GRAPH, OTHER = "compile", "cuda_graph", "other"
PHASES = (
    *(STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER, CUDA_GRAPH),
    *(COMMUNICATION, CHECKPOINT, EVALUATION, COMPILE, OTHER),
)

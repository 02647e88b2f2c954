"""The built-in phases of a rank's time."""

STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER = "startup", "data", "forward", "backward", "optimizer"
COMMUNICATION, CHECKPOINT, EVALUATION = "communication", "checkpoint", "evaluation"
COMPILE, OTHER = "compile", "other"
PHASES = (
    *(STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER),
    *(COMMUNICATION, CHECKPOINT, EVALUATION, COMPILE, OTHER),
)

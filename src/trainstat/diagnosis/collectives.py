"""The collective in which a rank's thread stands."""

from trainstat.model.snapshot import Activity

OF_GROUP = " of group "


def around(activity: Activity) -> str:
    """Such as "all_reduce of group 2"; empty if it is not known."""
    frames = activity.stack.frames if activity.stack else ()
    for frame in frames:
        if frame.file.endswith("torch/distributed/distributed_c10d.py"):
            is_default = activity.group in (None, "0") or frame.function.endswith("_group")
            return frame.function + ("" if is_default else f"{OF_GROUP}{activity.group}")
    return "the backward pass" if frames and "torch/autograd/" in frames[-1].file else ""

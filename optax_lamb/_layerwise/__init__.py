"""`layerwise` has three jobs, which `step.py` puts in order.

- `program.py` and `stages.py` find the stages of a traced loss.
- `passes.py` and `scans.py` run a stage, forwards or backwards. `traffic.py` and `streaming.py`
  meanwhile move arrays between the host and the device.
- `optimizer.py` steps some of the leaves.
"""

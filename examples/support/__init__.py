"""The models, data and run folders of `finetune_lm.py`, `train_bert.py` and `large_batch.py`."""

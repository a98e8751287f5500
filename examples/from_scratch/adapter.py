import torch
from model import ModelArgs, Transformer


def load(case):
    args = ModelArgs(**case.meta_params(), max_batch_size=case.max_batch, max_seq_len=case.max_len)
    model = Transformer(args).to(case.device, getattr(torch, case.dtype))
    model.load_state_dict(case.weights("meta"))
    return lambda tokens, start_pos: model(torch.from_numpy(tokens).to(case.device), start_pos)

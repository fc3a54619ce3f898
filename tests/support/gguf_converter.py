"""Runs llama.cpp's converter on several fixtures, in its own environment, with one start of torch.

The converter knows a tokenizer by a hash of its output, and some families look for their own
tokens. So the fixture's is read as any byte-level one, under the name that the job gives.
"""

import json
import logging
import sys
from functools import partialmethod
from pathlib import Path

source, jobs = sys.argv[1:]
sys.path[:0] = source, f"{source}/gguf-py"

import convert_hf_to_gguf  # noqa: E402
import gguf  # noqa: E402
import transformers  # noqa: E402
from conversion import TextModel, get_model_class  # noqa: E402

logging.basicConfig(level=logging.ERROR)
transformers.AutoTokenizer.from_pretrained = transformers.TokenizersBackend.from_pretrained
failed = False
for folder, out, tokenizer, *flags in json.loads(jobs):
    config = json.loads(Path(folder, "config.json").read_text())
    model = get_model_class(config["architectures"][0])
    if config["model_type"] == "mimo_v2_flash":  # It fails on the config as transformers reads it.
        model.__init__ = partialmethod(model.__init__, hparams=config)
    model.set_vocab = TextModel._set_vocab_gpt2
    model.get_vocab_base_pre = lambda self, _, name=tokenizer: name
    model.no_mtp = not config.get("text_config", config).get("num_nextn_predict_layers")
    if gguf.MODEL_TENSOR.FFN_GATE_UP_EXP not in gguf.MODEL_TENSORS[model.model_arch]:
        flags = [flag for flag in flags if flag != "--fuse-gate-up-exps"]  # It would be refused.
    sys.argv = ["convert", folder, "--outtype", "bf16", "--outfile", out, *flags]
    try:
        convert_hf_to_gguf.main()
    except Exception:
        logging.exception("cannot convert %s", folder)
        failed = True
sys.exit(failed)

"""Score a small task with lm-eval, and print each choice's log-likelihood as JSON.

Without arguments it runs Granite in transformers, which gives lm_eval_scores.json. Given the
address of `lumabri api` and the name of its model, it asks that instead.
"""

import contextlib
import json
import sys

import datasets
import lm_eval
import transformers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "The city of Berlin"],
    "How many legs does a spider have?": ["Eight", "Six", "A spider has no legs at all."],
    "What is 12 times 12?": ["144", "124", "1,212"],
    "Which gas do plants take in to make sugar?": ["Carbon dioxide", "Helium", "Neon"],
    "How is Japan written in Japanese?": ["日本", "中国", "한국 🙂"],
    "Which Python call prints a greeting?": ['print("hello")', "echo hello", "puts('hello');"],
    "Who wrote Hamlet?": ["William Shakespeare", "Jane Austen", "Nobody knows."],
    "What does ice become when it melts?": ["Water", "Sand", "A kind of dark, heavy smoke"],
}


def dataset(**metadata):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    return {"test": datasets.Dataset.from_list(rows)}


TASK = {
    "task": "small_quiz",
    "custom_dataset": dataset,
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def main(address=None, name=None):
    if address:
        backend = "local-completions"
        options = {"model": name, "tokenizer": GRANITE, "batch_size": 8}
        options["base_url"] = f"{address}/v1/completions"
    else:
        backend = "hf"
        options = {"pretrained": GRANITE, "dtype": "float32", "device": "cpu", "batch_size": 8}
    with contextlib.redirect_stdout(sys.stderr):
        results = lm_eval.simple_evaluate(backend, options, [TASK], bootstrap_iters=0)
    encode = transformers.AutoTokenizer.from_pretrained(GRANITE).encode
    scores = [
        {
            "text": context + choice,
            "ids": encode(context + choice),
            "context_length": len(encode(context)),
            "loglikelihood": loglikelihood,
            "is_greedy": is_greedy,
        }
        for sample in results["samples"]["small_quiz"]
        for (context, choice), (loglikelihood, is_greedy) in zip(
            sample["arguments"], sample["filtered_resps"], strict=True
        )
    ]
    print("[" + ",\n".join(map(json.dumps, scores)) + "]")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs one vLLM engine, and prints what it generated and which kernels its workers launched."""

import json
import sys
from collections import Counter

import vllm

import hrx_runtime as hrx

CALLS = Counter()


class Counting:
    """A worker extension."""

    def count_calls(self):
        for module in [module for name, module in sys.modules.items() if ".integrations.vllm." in name]:
            for name in ("attention", "gated_delta_rule"):
                if hasattr(module, name):
                    setattr(module, name, counted(name))

    def counted_calls(self):
        return dict(CALLS)


def counted(name):
    def call(*args, **options):
        CALLS[name] += 1
        CALLS.update(f"densified {x}" for x in hrx.explain(getattr(hrx, name), *args, **options).densified)
        return getattr(hrx, name)(*args, **options)

    return call


def main(options, rounds, new_tokens):
    engine = vllm.LLM(**options, worker_extension_cls="engine.Counting")
    engine.collective_rpc("count_calls")
    if options.get("runner") == "pooling":
        result = {"vectors": [x.outputs.embedding for x in engine.embed(rounds[0])]}
    else:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0)
        outputs = [output for prompts in rounds for output in engine.generate(prompts, sampling)]
        result = {
            "tokens": [x.outputs[0].token_ids for x in outputs],
            "logprobs": [x.outputs[0].cumulative_logprob for x in outputs],
            "cached": [x.num_cached_tokens for x in outputs],
        }
    print("RESULT", json.dumps(result | {"calls": engine.collective_rpc("counted_calls")}), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

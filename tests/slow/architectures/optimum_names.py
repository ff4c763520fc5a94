"""The names of the models that Optimum writes: an architecture, a precision, and further words."""

_PLAIN = """arcee bart bigbird_pegasus blenderbot blenderbot_small bloom codegen cohere deepseek_v3
falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite helium
llama marian mbart mistral mpt nemotron olmo olmo2 opt pegasus phi phi3 qwen2 qwen3 qwen3_moe
smollm3 stablelm"""

_VARIANTS = """falcon-fp32-alibi-eager falcon-fp32-new gemma2-fp32-capped-eager gpt2-fp32-eager
gpt2-int8 gpt_bigcode-fp32-heads gptj-int8 llama-fp16 llama-fp32-eager opt-fp32-eager
phi3-fp32-long qwen3_moe-fp16 qwen3_moe-int8"""

_OLDER = """bloom-fp32 bloom-int8 gpt2-fp32 gpt2-fp32-merged gpt2-int8-merged gpt_bigcode-fp32
gpt_bigcode-int8 gpt_neox-fp32 gptj-fp32 llama-fp32 llama-fp32-merged mistral-fp32 mpt-fp32
opt-fp32 opt-fp32-merged"""

OPTIMUM_ARCHITECTURES = frozenset(_PLAIN.split())
OPTIMUM = [f"optimum-{x}-fp32" for x in _PLAIN.split()]
OPTIMUM += [f"optimum-{x}" for x in _VARIANTS.split()]
OPTIMUM_1 = [f"optimum1-{x}" for x in _OLDER.split()]

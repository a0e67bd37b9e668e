"""Tiny random models, and a byte-level tokenizer in which a word can be spelled in several ways."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 272
MERGES = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o")]
END = 256 + len(MERGES)


def tiny_tokenizer(template=CHATML, end="<|im_end|>", special=("<|im_start|>", "<|endoftext|>"), bos=None):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([end, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, bos_token=bos, chat_template=template
    )


ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gemma2": {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
}
RECURRENT = ("lfm2", "jamba")


def tiny_model(architecture="llama", seed=0, **settings):
    config = transformers.AutoConfig.for_model(
        architecture,
        **{
            "vocab_size": VOCABULARY,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "initializer_range": 0.2,
            "tie_word_embeddings": True,
            "bos_token_id": None,
            "pad_token_id": END,
            # One token in eight ends a reply, so that random replies are short and of many lengths.
            "eos_token_id": [END, *range(0, 256, 8)],
        }
        | ARCHITECTURES[architecture]
        | settings,
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def stock_logprobs(model, tokens, temperature=1.0):
    """The log-probability of each token after the first, from transformers' own forward pass."""
    ids = torch.tensor([list(map(int, tokens))])
    logprobs = (model(input_ids=ids).logits[0, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def save_parrot(folder, replies, ends_after=()):
    """A real model whose every reply is one of these, drawn evenly. Each reply is one token, and the end follows it."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(replies)
    spoken = tokenizer.convert_tokens_to_ids(replies)
    model = tiny_model(tie_word_embeddings=False, eos_token_id=END).requires_grad_(False)
    for layer in model.model.layers:  # so that the next token depends on the last one alone
        layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
    # They are large, or the layers would outweigh them after a few updates, and replies would no longer end.
    embedding[:, 0], embedding[spoken, 0], embedding[spoken, 1] = 100, 0, 100
    embedding[tokenizer.convert_tokens_to_ids(list(ends_after)), :2] = torch.tensor([0.0, 100.0])
    head[spoken, 0] = head[END, 1] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

"""EasyAnimate's layer names in diffusers and in the original, whose `attn2` is the text half of joint attention."""

# (diffusers, original)
_TEXT_ATTENTION = (
    ("attn1.add_q_proj", "attn2.to_q"),
    ("attn1.add_k_proj", "attn2.to_k"),
    ("attn1.add_v_proj", "attn2.to_v"),
    ("attn1.to_add_out", "attn2.to_out.0"),
    ("attn1.norm_added_q", "attn2.norm_q"),
    ("attn1.norm_added_k", "attn2.norm_k"),
)


def to_original(name: str) -> str:
    for ours, theirs in _TEXT_ATTENTION:
        name = name.replace(ours, theirs)
    return name


def from_original(name: str) -> str:
    for ours, theirs in _TEXT_ATTENTION:
        name = name.replace(theirs, ours)
    return name

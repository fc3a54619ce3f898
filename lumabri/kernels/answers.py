"""What the known-answer test must give. Any change to a kernel's bits raises the version."""

NUMERICS_VERSION = 1

KNOWN_ANSWERS = {
    "encode": 0xC2AA4D21C62D8130,
    "quantize.Q8": 0x4A52F70B4B44F553,
    "quantize.Q4": 0x17D542F1EBF467B7,
    "matmul.F32": 0x6C37F4DCF30B5304,
    "matmul.Q8": 0x4C280B73CDD8CA29,
    "matmul.Q4": 0xAC9107859821EEAA,
    "matmul.MXFP4": 0xFBC4904F0B4A8D19,
    "experts.F32": 0x76B81870824BC45A,
    "experts.Q8": 0xFFEA88C641E26D08,
    "experts.Q4": 0x949248889BD65FC7,
    "experts.MXFP4": 0x5F978CE9A1F9C7CD,
    "groups.F32": 0xD60C86BA4043FE95,
    "groups.Q8": 0x7522A2EBBA143C7E,
    "route": 0x5A883D2338EFFEA8,
    "attention": 0xFB958A8791ABE3B6,
    "rowwise": 0xB927160D86ADEEAC,
    "elementary": 0x5003AF1BCFDF3F34,
    "latents": 0x2DD7F3879FE73BFB,
    "recurrent": 0x78BB58AB4187B925,
    "streams": 0xDF3D0F9FE6809BE8,
    "fused": 0x629EA2D0A850EA31,
    "gelu": 0x5707196AE6090CDF,
}

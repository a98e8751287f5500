// A LLaMA in JavaScript, for Node.js 26, judged through files alone:
//
//   verify-llama cases cases/ --limits '{"max_batch": 1, "max_len": 600, "unsupported": ["scaling", "bias"]}'
//   node examples/port.mjs cases/
//   verify-llama compare cases/ --dtype float32
import { existsSync, readFileSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

function readWeights(file) {
  const bytes = new Uint8Array(readFileSync(file)).buffer;
  const start = 8 + Number(new DataView(bytes).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(bytes.slice(8, start)));
  const tensor = ({ data_offsets: [from, to] }) => new Float32Array(bytes.slice(start + from, start + to));
  return Object.fromEntries(Object.entries(header).map(([name, entry]) => [name, tensor(entry)]));
}

function dot(a, aStart, b, bStart, size) {
  let sum = 0;
  for (let i = 0; i < size; i++) sum += a[aStart + i] * b[bStart + i];
  return sum;
}

const times = (w, x) => new Float32Array(w.length / x.length).map((_, row) => dot(w, row * x.length, x, 0, x.length));
const plus = (x, y) => x.map((value, i) => value + y[i]);

function norm(x, weight, c) {
  const rms = Math.sqrt(dot(x, 0, x, 0, x.length) / x.length + c.rms_norm_eps);
  return x.map((value, i) => (value / rms) * weight[i]);
}

function rope(x, position, c) {
  const half = c.head_dim / 2;
  return x.map((value, i) => {
    const angle = position * c.rope_theta ** (-(i % half) / half);
    return value * Math.cos(angle) + (i % c.head_dim < half ? -x[i + half] : x[i - half]) * Math.sin(angle);
  });
}

function attend(q, seen, c) {
  const size = c.head_dim, mixed = new Float32Array(q.length);
  for (let head = 0; head < c.num_attention_heads; head++) {
    const shared = Math.floor((head * c.num_key_value_heads) / c.num_attention_heads) * size;
    const scores = seen.map(({ k }) => dot(q, head * size, k, shared, size) / Math.sqrt(size));
    const top = Math.max(...scores), shares = scores.map((score) => Math.exp(score - top));
    const total = shares.reduce((a, b) => a + b);
    seen.forEach(({ v }, at) => {
      for (let i = 0; i < size; i++) mixed[head * size + i] += (shares[at] / total) * v[shared + i];
    });
  }
  return mixed;
}

function step(token, position, cache, weights, c) {
  const embedding = weights["model.embed_tokens.weight"];
  let x = embedding.slice(token * c.hidden_size, (token + 1) * c.hidden_size);
  cache.forEach((seen, layer) => {
    const w = (name) => weights[`model.layers.${layer}.${name}.weight`];
    let h = norm(x, w("input_layernorm"), c);
    const [q, k, v] = ["q", "k", "v"].map((part) => times(w(`self_attn.${part}_proj`), h));
    seen.splice(position, Infinity, { k: rope(k, position, c), v });
    const mixed = attend(rope(q, position, c), seen.slice(-(c.sliding_window ?? Infinity)), c);
    x = plus(x, times(w("self_attn.o_proj"), mixed));
    h = norm(x, w("post_attention_layernorm"), c);
    const up = times(w("mlp.up_proj"), h);
    const gated = times(w("mlp.gate_proj"), h).map((gate, i) => (gate / (1 + Math.exp(-gate))) * up[i]);
    x = plus(x, times(w("mlp.down_proj"), gated));
  });
  return times(weights["lm_head.weight"] ?? embedding, norm(x, weights["model.norm.weight"], c));
}

for (const name of readdirSync(process.argv[2])) {
  const file = (base) => join(process.argv[2], name, base);
  if (!existsSync(file("calls.json"))) continue;
  const config = JSON.parse(readFileSync(file("config.json"))), weights = readWeights(file("model.safetensors"));
  config.rope_theta ??= config.rope_parameters.rope_theta; // as transformers 5 saves it
  const cache = Array.from({ length: config.num_hidden_layers }, () => []);
  const logits = JSON.parse(readFileSync(file("calls.json"))).flatMap(({ start_pos, tokens: [row] }) =>
    row.map((token, i) => step(token, start_pos + i, cache, weights, config)),
  );
  writeFileSync(file("logits.bin"), Buffer.concat(logits.map((row) => Buffer.from(row.buffer))));
}

// node translate.mjs NAGA_PREFIX SHADERS_JSON
import fs from "node:fs";

const [home, path] = process.argv.slice(2);
const naga = await import(`${home}/node_modules/naga-wasm/dist/node.js`);
const shaders = JSON.parse(fs.readFileSync(path));
for (const [source] of shaders) {
  const module = naga.parseWgsl(source);
  const info = naga.validate(module);
  const texts = [
    naga.writeHlsl(module, info, { shaderModel: "6_0" }),
    naga.writeMsl(module, info, { langVersion: [2, 4] }),
  ];
  if (!texts[0].includes("[numthreads") || !texts[1].includes("kernel void")) {
    throw new Error(`A translation has no entry point:\n${source}`);
  }
}
console.log(`naga ${naga.nagaVersion} wrote ${shaders.length} kernels as HLSL and for Metal.`);

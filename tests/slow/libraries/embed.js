// node embed.js PACKAGE TEXT_MODEL IMAGE_MODEL
const fs = require("fs");
const [home, textPath, imagePath] = process.argv.slice(2);
const ort = require(home);

(async () => {
  const options = { intraOpNumThreads: 2, graphOptimizationLevel: "all", enableCpuMemArena: false };
  const text = await ort.InferenceSession.create(textPath, options);
  const image = await ort.InferenceSession.create(fs.readFileSync(imagePath));
  const ids = (f) => new ort.Tensor("int64", BigInt64Array.from({ length: 18 }, f), [2, 9]);
  const feed = {
    input_ids: ids((_, i) => BigInt(1000 + 7 * i)),
    attention_mask: ids(() => 1n),
    token_type_ids: ids(() => 0n),
  };
  const pixels = Float32Array.from({ length: 3 * 224 * 224 }, (_, i) => Math.sin(i));
  const pixel_values = new ort.Tensor("float32", pixels, [1, 3, 224, 224]);
  const first = (outputs) => Array.from(Object.values(outputs)[0].data);
  const wrong = { ...feed, input_ids: new ort.Tensor("float32", [1], [1, 1]) };
  console.log(
    JSON.stringify({
      about: [text, image].map((x) => [x.inputMetadata, x.outputMetadata]),
      refusal: await text.run(wrong).catch((error) => error.message),
      text: first(await text.run(feed)),
      image: first(await image.run({ pixel_values })),
    }),
  );
  await Promise.all([text.release(), image.release()]);
})();

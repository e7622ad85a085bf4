// Embeds boxes of a frame with a cdpm bundle, and checks the result against its reference frame.
// Usage: node embed.ts BUNDLE
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import ort from "onnxruntime-node";
import sharp from "sharp";

type Frame = { data: Uint8Array; width: number; height: number }; // Interleaved RGB.
type Graph = { file: string; role: string; precision: string };

/** For each output pixel, the [source index, weight] pairs of an antialiased triangle filter. */
function computeTaps(start: number, end: number, outputSize: number): number[][][] {
  const scale = (end - start) / outputSize;
  const radius = Math.max(scale, 1); // The filter widens as the crop shrinks.
  return Array.from({ length: outputSize }, (_, index) => {
    const center = start + (index + 0.5) * scale;
    const first = Math.max(start, Math.round(center - radius));
    const length = Math.min(end, Math.round(center + radius)) - first;
    const weights = Array.from({ length }, (_, i) => 1 - Math.abs(first + i + 0.5 - center) / radius);
    const total = weights.reduce((sum, weight) => sum + weight, 0);
    return weights.map((weight, i) => [first + i, weight / total]);
  });
}

/** Stretch the x1, y1, x2, y2 `box` of `frame` to `width` x `height`, as `Embedder` does. */
function resizeBox(frame: Frame, box: number[], width: number, height: number): Uint8ClampedArray {
  const limits = [frame.width, frame.height];
  const [x1, y1, x2, y2] = box.map((x, i) => Math.min(Math.max(Math.round(x), 0), limits[i % 2]));
  if (!(x1 < x2 && y1 < y2)) throw new RangeError(`The box [${box}] has no pixel in the frame.`);
  const columnTaps = computeTaps(x1, x2, width);
  const crop = new Uint8ClampedArray(height * width * 3);
  const row = new Float32Array(frame.width * 3);
  computeTaps(y1, y2, height).forEach((rowTaps, y) => {
    row.fill(0);
    for (const [source, weight] of rowTaps)
      for (let i = x1 * 3; i < x2 * 3; i++) row[i] += weight * frame.data[source * row.length + i];
    for (let i = 0; i < width * 3; i++) {
      const taps = columnTaps[Math.floor(i / 3)];
      crop[y * width * 3 + i] = taps.reduce((sum, tap) => sum + tap[1] * row[tap[0] * 3 + (i % 3)], 0);
    }
  });
  return crop;
}

/** Load a bundle, and return a function from a frame and its boxes to unit embeddings. */
export async function createEmbedder(bundle: string) {
  const { graphs, width, height } = await readJson(bundle, "manifest.json");
  const graph = graphs.find((x: Graph) => x.role === "fused" && x.precision === "fp32");
  const session = await ort.InferenceSession.create(join(bundle, graph.file));
  return async (frame: Frame, boxes: number[][]): Promise<Float32Array[]> => {
    if (boxes.length === 0) return [];
    const pixels = new Uint8Array(boxes.length * height * width * 3);
    boxes.forEach((box, i) => pixels.set(resizeBox(frame, box, width, height), i * height * width * 3));
    const images = new ort.Tensor("uint8", pixels, [boxes.length, height, width, 3]);
    const { data, dims } = (await session.run({ images }, ["vectors"])).vectors;
    return boxes.map((_, i) => (data as Float32Array).subarray(i * dims[1], (i + 1) * dims[1]));
  };
}

async function readJson(directory: string, filename: string) {
  return JSON.parse(await readFile(join(directory, filename), "utf8"));
}

if (import.meta.main) {
  const bundle = process.argv[2] ?? "bundle";
  const embedBoxes = await createEmbedder(bundle);
  const reference = await readJson(bundle, (await readJson(bundle, "manifest.json")).reference_frames[0]);
  const image = sharp(join(bundle, reference.image)).removeAlpha().toColorspace("srgb");
  const { data, info } = await image.raw().toBuffer({ resolveWithObject: true });
  const embeddings = await embedBoxes({ data, ...info }, reference.boxes);
  const cosines = embeddings.map((x, i) => x.reduce((sum, v, j) => sum + v * reference.vectors[i][j], 0));
  console.log(JSON.stringify({ cosines }));
  process.exitCode = cosines.every((cosine) => cosine >= 0.995) ? 0 : 1;
}

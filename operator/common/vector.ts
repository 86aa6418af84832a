export function computeDot(a: Float32Array, b: Float32Array, offsetInB: number = 0): number {
  let dot = 0;
  for (let index = 0; index < a.length; index++) dot += a[index]! * b[offsetInB + index]!;
  return dot;
}

/** Scales `vector` to length 1 in place, and returns its former length. */
export function normalizeVector(vector: Float32Array): number {
  const length = Math.sqrt(computeDot(vector, vector));
  if (length) for (let index = 0; index < vector.length; index++) vector[index]! /= length;
  return length;
}

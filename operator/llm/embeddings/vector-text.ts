// An embedding's output text is the base64 of its little-endian 32-bit floats. The response cache stores it.

export function encodeVector(values: number[]): string {
  return Buffer.from(Float32Array.from(values).buffer).toString('base64');
}

/** Empty if `text` is not a whole number of floats. */
export function decodeVector(text: string): Float32Array {
  const { buffer } = new Uint8Array(Buffer.from(text, 'base64'));
  return buffer.byteLength % Float32Array.BYTES_PER_ELEMENT ? new Float32Array() : new Float32Array(buffer);
}

import { readFileSync } from 'node:fs';

/** Reads a package's WebAssembly file. hack/build.mjs must copy it beside the bundle. */
export function readWasm(specifier: string): Buffer {
  return readFileSync(new URL(import.meta.resolve(specifier)));
}

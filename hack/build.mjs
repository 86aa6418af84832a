import { cp, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { build } from 'esbuild';

// These files are resolved at run time by their package's name. Each is copied without the rest of its package.
const WASM_FILES = [
  'onnxruntime-web/ort-wasm-simd-threaded.wasm',
  '@llamaindex/liteparse-wasm/liteparse_wasm_bg.wasm',
  '@firecrawl/pdf-inspector-wasm/pdf_inspector_wasm_bg.wasm',
  '@hyzyla/pdfium/pdfium.wasm',
];

/** A bundled package's name and license, with the license and notice files that it ships. */
async function readNotice(directory) {
  const { name, version, license, repository } = JSON.parse(await readFile(join(directory, 'package.json'), 'utf8'));
  const files = (await readdir(directory)).filter((file) => /^((un)?licen[cs]e|copying|notice)/i.test(file));
  const texts = await Promise.all(files.map((file) => readFile(join(directory, file), 'utf8')));
  const licenseText = texts.join('\n\n') || `It ships no license file. See ${repository?.url ?? repository}`;
  return `${name} ${version} (${license ?? 'see below'})\n\n${licenseText}`;
}

// One chunk per lazily imported command keeps start-up short. Native addons stay outside.
await rm('dist', { recursive: true, force: true });
const { metafile } = await build({
  // Loading main runs the program. As an entry it has no hash in its name, so the image's warm-up of the chunks skips it.
  entryPoints: {
    apwa: 'operator/cli/bin.ts',
    index: 'operator/index.ts',
    main: 'operator/cli/main.ts',
    'query-child': 'operator/tables/query-child.ts',
    'document-child': 'operator/tables/documents/document-child.ts',
  },
  outdir: 'dist',
  bundle: true,
  splitting: true,
  minifyWhitespace: true,
  minifySyntax: true,
  format: 'esm',
  platform: 'node',
  target: 'node26',
  external: ['@duckdb/node-bindings', 'usearch', '@napi-rs/canvas'],
  banner: {
    js: "import { createRequire as bundleRequire } from 'node:module'; const require = bundleRequire(import.meta.url);",
  },
  metafile: true,
  logLevel: 'warning',
});

for (const file of WASM_FILES) await cp(new URL(import.meta.resolve(file)), `dist/node_modules/${file}`);

const directories = Object.keys(metafile.inputs).flatMap(
  (path) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path) ?? [],
);
const notices = await Promise.all([...new Set(directories)].map(readNotice));
await writeFile('dist/THIRD-PARTY-NOTICES.txt', [...new Set(notices)].sort().join(`\n\n${'-'.repeat(80)}\n\n`));

// Writes the library's type declarations to dist/types/. They must type-check with no other package installed.
import { execFileSync } from 'node:child_process';
import { cp, mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { compile } from 'json-schema-to-typescript';
import { z } from 'zod';
import { KINDS } from '../operator/api/v1alpha1/kinds.ts';

/** The modules whose declarations ship as `tsc` emits them. */
const PUBLIC_MODULES = ['index', 'api/errors', 'api/reasons'];

function declareSchemasByKind(name, field, io) {
  const schemas = Object.fromEntries(Object.entries(KINDS).map(([kind, entry]) => [kind, entry[field]]));
  return compile(z.toJSONSchema(z.strictObject(schemas), { io, target: 'draft-7' }), name, {
    bannerComment: '',
    additionalProperties: false,
    ignoreMinAndMaxItems: true,
  });
}

const emitDirectory = await mkdtemp(join(tmpdir(), 'apwa-types-'));
try {
  const flags = ['--noEmit', 'false', '--noCheck', '--declaration', '--emitDeclarationOnly', '--rootDir', '.'];
  execFileSync(process.execPath, ['node_modules/typescript/bin/tsc', ...flags, '--outDir', emitDirectory], {
    stdio: 'inherit',
  });
  for (const name of PUBLIC_MODULES) await cp(join(emitDirectory, `operator/${name}.d.ts`), `dist/types/${name}.d.ts`);
} finally {
  await rm(emitDirectory, { recursive: true });
}

// The source derives these types from Zod, which users do not have. JSON Schema also keeps the fields' descriptions.
await mkdir('dist/types/local', { recursive: true });
const declarations = [
  await declareSchemasByKind('SpecInputs', 'spec', 'input'),
  await declareSchemasByKind('Specs', 'spec', 'output'),
  await declareSchemasByKind('Statuses', 'status', 'output'),
  // Merges with the declaration in the DOM library or @types/node, and stands in for it in a project with neither.
  'declare global {\n  interface AbortSignal {\n    readonly aborted: boolean;\n  }\n}\n',
];
await writeFile('dist/types/local/manifests.d.ts', declarations.join('\n'));

import { globSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { stringify } from 'yaml';
import { type Kind, KINDS } from '../operator/api/v1alpha1/kinds.ts';
import manifest from '../package.json' with { type: 'json' };
import { buildCrd } from './generate-crds.ts';
import { dashboard } from './generate-dashboard.ts';
import { reference } from './generate-reference.ts';
import { buildAnyManifestSchema, buildManifestSchema, buildValuesSchema } from './generate-schemas.ts';

const NOTICE = 'Generated from operator/api by `node hack/generate.ts`. Do not edit.';
const CHART = 'charts/apwa';
const CRD_DIRECTORIES = ['crds', `${CHART}/files`];

process.chdir(join(import.meta.dirname, '..'));
const read = (path: string): string => readFileSync(path, 'utf8');
const json = (value: object): string => `${JSON.stringify(value, null, 2)}\n`;
const expected = new Map([
  ['docs/reference.md', `<!-- ${NOTICE} -->\n${reference()}`],
  ['schemas/apwa.json', json(buildAnyManifestSchema())],
  [`${CHART}/Chart.yaml`, read(`${CHART}/Chart.yaml`).replaceAll(/(?<=^(version|appVersion): ).*/gm, manifest.version)],
  [`${CHART}/values.schema.json`, json(buildValuesSchema(read(`${CHART}/values.yaml`)))],
  [`${CHART}/monitoring/dashboard.json`, json(dashboard())],
]);
for (const kind of Object.keys(KINDS) as Kind[]) {
  // Kubernetes reads YAML 1.1, where a bare `n` or `on` is a boolean.
  const yaml = stringify(buildCrd(kind), { version: '1.1', lineWidth: 0, aliasDuplicateObjects: false });
  for (const directory of CRD_DIRECTORIES)
    expected.set(`${directory}/${KINDS[kind].plural}.yaml`, `# ${NOTICE}\n${yaml}`);
  expected.set(`schemas/${kind.toLowerCase()}.json`, json(buildManifestSchema(kind)));
}

const present = globSync([
  ...expected.keys(),
  'schemas/*',
  ...CRD_DIRECTORIES.map((directory) => `${directory}/*.yaml`),
]);
const drifted = [...new Set([...expected.keys(), ...present])].filter(
  (path) => !present.includes(path) || read(path) !== expected.get(path),
);
for (const path of drifted) {
  if (process.argv.includes('--check')) {
    console.error(`${path} is out of date. Run: node hack/generate.ts`);
    process.exitCode = 1;
  } else if (expected.has(path)) {
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, expected.get(path)!);
  } else rmSync(path);
}

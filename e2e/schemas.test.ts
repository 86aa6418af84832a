import { globSync, readFileSync } from 'node:fs';
import { basename } from 'node:path';
import { expect, test } from '@jest/globals';
import { Ajv } from 'ajv';
import { parse, parseAllDocuments } from 'yaml';
import { KINDS } from '../operator/api/v1alpha1/kinds.ts';

const read = (path) => readFileSync(path, 'utf8');

function undescribed(schema, path) {
  const inner = schema.items ?? schema.additionalProperties;
  if (typeof inner === 'object') return undescribed(inner, path);
  return Object.entries(schema.properties ?? {}).flatMap(([name, field]) => [
    ...(field.description ? [] : [`${path}.${name}`]),
    ...undescribed(field, `${path}.${name}`),
  ]);
}

test.each(Object.keys(KINDS))('kubectl explain has words for every field of %s', (kind) => {
  const { openAPIV3Schema: schema } = parse(read(`crds/${KINDS[kind].plural}.yaml`)).spec.versions[0].schema;
  expect(undescribed({ properties: { [kind]: schema } }, '')).toEqual([]);
});

test("the editors' schema takes every example, and marks a typo or an unknown kind", () => {
  const ajv = new Ajv({ strict: false, validateFormats: false });
  for (const path of globSync('schemas/*.json')) ajv.addSchema(JSON.parse(read(path)), basename(path));
  const faults = (object) => (ajv.validate('apwa.json', object) ? '' : ajv.errorsText());
  const objects = globSync(['examples/**/*.yaml', 'sandbox-images/*/*.yaml'], { exclude: ['examples/gitops/helm'] })
    .flatMap((path) => parseAllDocuments(read(path)))
    .map((document) => document.toJS());
  expect(objects.map(faults).filter(Boolean)).toEqual([]);

  const job = objects.find(({ kind }) => kind === 'AgentJob');
  expect(faults({ ...job, spec: { ...job.spec, budgett: {} } })).toContain('data/spec must NOT have additional');
  expect(faults({ ...job, kind: 'AgentJobs' })).toContain('data/kind');
});

import { readFileSync } from 'node:fs';
import { parse } from 'yaml';
import { createResource } from './harness.ts';

/** The Capability that sandbox-images/ ships, with the image that the test cluster has. */
export function loadBundledCapability(name: 'shell' | 'browser', changes: object = {}, as: string = name): object {
  const file = new URL(`../sandbox-images/${name}/capability.yaml`, import.meta.url);
  const { spec } = parse(readFileSync(file, 'utf8')) as { spec: object };
  return createResource('Capability', as, { ...spec, image: `localhost/sandbox-${name}:dev`, ...changes });
}

/** A table, a template and a job, all called `name`, which publishes `name`-out. */
export function createOneStepJob(name: string, rows: object[], template: object, job: object = {}): object[] {
  return [
    createResource('DataTable', name, { source: { inline: rows } }),
    createResource('SubtaskTemplate', name, template),
    createResource('AgentJob', name, {
      steps: [{ name: 'work', template: name, forEach: name }],
      outputs: [{ name: `${name}-out` }],
      ...job,
    }),
  ];
}

/** A template that runs one shell command for each row. */
export function command(script: string, env: object = {}): object {
  const properties = { exitCode: { type: 'integer' }, stdout: { type: 'string' } };
  return {
    tool: { capability: 'shell', name: 'bash', arguments: { command: script, env } },
    output: { schema: { type: 'object', properties } },
  };
}

import { execFile } from 'node:child_process';
import { cpSync, globSync, mkdirSync, readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { createAgentResponder, createQuestionRows } from '../hack/sim/agents.ts';
import { createLocalFixture, createResource } from '../operator/testing/local-fixture.ts';
import { createSlowChain, WORLD } from '../operator/testing/slow-chain.ts';

const { version } = JSON.parse(readFileSync('package.json', 'utf8'));

const createProgram = (baseURL) => `
import { type Manifest, runManifests, ValidationError } from 'apwa';

const apiVersion = 'apwa.dev/v1alpha1';
const resources: Manifest[] = [
  { apiVersion, kind: 'Model', metadata: { name: 'm' }, spec: { baseURL: '${baseURL}', model: 'sim', parameters: { temperature: 0 } } },
  { apiVersion, kind: 'SubtaskTemplate', metadata: { name: 't' }, spec: { model: 'm', prompt: '{{ id }}', output: { schema: { type: 'object', required: ['x'], properties: { x: { type: 'string' } } } } } },
  { apiVersion, kind: 'AgentJob', metadata: { name: 'j' }, spec: { steps: [{ name: 's', template: 't', forEach: 'rows' }], outputs: [{ name: 'out' }] } },
];
const { succeeded, jobs, outputs } = await runManifests({ resources, tables: { rows: [{ id: 'a' }, { id: 'b' }] }, signal: AbortSignal.timeout(600_000) });
const rowCount: number | undefined = jobs.j.progress?.succeeded;
const ids = (await Array.fromAsync(outputs.out)).map(({ id }) => id);

// @ts-expect-error A Model has no such field.
const invalid: Manifest<'Model'> = { apiVersion, kind: 'Model', metadata: { name: 'm' }, spec: { baseURL: '', model: '', modle: '' } };
const reason = await runManifests({ resources: [invalid] }).catch((error) => error instanceof ValidationError && error.reason);
console.log(JSON.stringify([succeeded, rowCount, ids, reason]));
`;

test('the npm tarball, installed elsewhere, brings only the native addons, and works as a CLI and as a typed library', async () => {
  const { dir, sim, write, jsonl } = await createLocalFixture({ respond: createAgentResponder(WORLD, 0.01) });
  const run = (command, args, cwd = dir) => promisify(execFile)(command, args, { cwd });

  // Packing rebuilds dist/, so it works on a copy.
  const source = join(dir, 'source');
  for (const path of [
    'package.json',
    'tsconfig.json',
    'LICENSE',
    'hack/build.mjs',
    'hack/build-types.mjs',
    'hack/prepare.mjs',
    'operator',
    'schemas',
  ])
    cpSync(path, join(source, path), { recursive: true });
  symlinkSync(resolve('node_modules'), join(source, 'node_modules'));
  await run('npm', ['pack', '--pack-destination', dir], source);
  await run('npm', ['install', '--global', '--prefix', dir, '--prefer-offline', '--no-audit', `./apwa-${version}.tgz`]);

  const installed = join(dir, 'lib/node_modules/apwa');
  expect(readdirSync(join(installed, 'node_modules'))).toEqual([
    '.bin',
    '@duckdb',
    '@napi-rs',
    'bindings',
    'detect-libc',
    'file-uri-to-path',
    'node-addon-api',
    'node-gyp-build',
    'usearch',
  ]);
  expect(globSync(['LICENSE', 'schemas/apwa.json'], { cwd: installed })).toHaveLength(2);
  const notices = readFileSync(join(installed, 'dist/THIRD-PARTY-NOTICES.txt'), 'utf8');
  expect(notices).toMatch(/^zod \S+ \(MIT\)\n\nMIT License/m);

  write('more.yaml', [
    createResource('Model', 'small', {
      baseURL: sim.url,
      model: 'sim',
      parameters: { max_tokens: 20 },
      pricing: { input: 1, output: 1 },
    }),
    createResource('DataTable', 'questions', { source: { inline: createQuestionRows(60) } }),
    createResource('WorkflowGraph', 'math', createSlowChain()),
  ]);
  const apwa = join(dir, 'bin/apwa');
  const { stdout } = await run(apwa, [
    'run',
    '-f',
    resolve('examples/redact.yaml'),
    'more.yaml',
    '--out=.',
    '--output=json',
  ]);
  expect(jsonl('clean-tickets.jsonl').map(({ id }) => id)).toEqual(['001', '002']);
  expect(JSON.parse(stdout).items.find(({ kind }) => kind === 'WorkflowGraph').status.optimization.outcome).toBe(
    'Passed',
  );

  const oldVersionHook = `data:text/javascript,Object.defineProperty(process.versions, 'node', { value: '24.16.0' })`;
  await expect(run(process.execPath, ['--import', oldVersionHook, apwa, '--version'])).rejects.toMatchObject({
    code: 1,
    stderr: 'apwa needs Node.js 26 or later, and this is 24.16.0.\n',
  });

  mkdirSync(join(dir, 'project'));
  const project = join(dir, 'project');
  write('project/package.json', '{"type":"module"}');
  write('project/main.ts', createProgram(sim.url));
  await run('npm', ['install', '--prefer-offline', '--no-audit', `../apwa-${version}.tgz`], project);
  const typeCheck = (file, lib) =>
    run(
      resolve('node_modules/.bin/tsc'),
      ['--noEmit', '--strict', '--module', 'nodenext', '--skipLibCheck', 'false', '--lib', lib, file],
      project,
    ).catch(({ stdout }) => ({ stdout }));
  write('project/bare.ts', "export * from 'apwa';");
  expect([(await typeCheck('main.ts', 'esnext,dom')).stdout, (await typeCheck('bare.ts', 'es2022')).stdout]).toEqual([
    '',
    '',
  ]);
  // The program ends by itself, and prints only its own line.
  expect(await run(process.execPath, ['main.ts'], project)).toEqual({
    stdout: '[true,2,["a","b"],"InvalidManifest"]\n',
    stderr: '',
  });
}, 180_000);

import { execFile } from 'node:child_process';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { createLocalFixture, createResource } from '../operator/testing/local-fixture.ts';

test('the last commit, installed globally from its Git URL, runs a job', async () => {
  const { dir, sim, write, jsonl } = await createLocalFixture();
  const run = (command, ...args) => promisify(execFile)(command, args, { cwd: dir });
  await run('npm', 'install', '--global', '--prefix', dir, `git+file://${resolve('.')}`);
  write('model.yaml', [
    createResource('Model', 'small', { baseURL: sim.url, model: 'sim', pricing: { input: 1, output: 1 } }),
  ]);
  await run(join(dir, 'bin/apwa'), 'run', '-f', resolve('examples/redact.yaml'), 'model.yaml', '--out=.');
  expect(jsonl('clean-tickets.jsonl')).toHaveLength(2);
}, 400_000);

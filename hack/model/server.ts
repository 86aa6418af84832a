import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { basename } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { findFreePort } from '../../operator/testing/ports.ts';

export interface LocalModel {
  /** Ends in /v1. */
  url: string;
  /** The model's id at that endpoint. */
  id: string;
  close(): Promise<void>;
}

/** Serves a small real model on the CPU through llama.cpp, downloading it first if need be. */
export async function startModel(
  options: { host?: string; port?: number; name?: string; hasTools?: boolean } = {},
): Promise<LocalModel> {
  const fetchScript = fileURLToPath(new URL('fetch.sh', import.meta.url));
  const file = execFileSync(fetchScript, options.name ? [options.name] : [], {
    encoding: 'utf8',
    stdio: ['ignore', 'pipe', 'inherit'],
  }).trim();
  const { host = '127.0.0.1', port = await findFreePort(host) } = options;
  const id = basename(file, '.gguf');
  const flags = {
    model: file,
    alias: id,
    host,
    port,
    parallel: 4,
    'ctx-size': 8192,
    ...(options.hasTools && { 'chat-template-file': fileURLToPath(new URL('tools-template.jinja', import.meta.url)) }),
    ...(id.startsWith('SmolVLM') && { mmproj: file.replace(/gguf$/, 'mmproj.gguf') }),
  };
  const server = spawn(
    'llama-server',
    Object.entries(flags).flatMap(([name, value]) => [`--${name}`, `${value}`]),
    // Threads that spin while they wait make the model many times slower on a busy machine.
    { stdio: ['ignore', 'ignore', 'pipe'], env: { OMP_WAIT_POLICY: 'passive', ...process.env } },
  );
  let log = '';
  server.stderr.on('data', (chunk) => (log = `${log}${chunk}`.slice(-2000)));
  const closed = once(server, 'close');
  const url = `http://${host}:${port}/v1`;
  while (!(await fetch(`${url}/health`).catch(() => undefined))?.ok) {
    if (await Promise.race([closed, sleep(100)])) throw new Error(`llama-server stopped:\n${log}`);
  }
  return {
    url,
    id,
    async close() {
      server.kill();
      await closed;
    },
  };
}

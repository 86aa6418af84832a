import { once } from 'node:events';
import { createServer as createHttpsServer } from 'node:https';
import { createServer } from 'node:net';
import { WorkerPool } from '../engine/distributed/worker-pool.ts';
import { runWorkerSession } from '../engine/distributed/worker-session.ts';
import { createNumberedRows } from './rows.ts';
import { TEST_CREDENTIALS, TEST_PEER } from './tls.ts';

export async function startServer(handle) {
  const server = createServer(handle).listen(0, '127.0.0.1');
  await once(server, 'listening');
  return { server, port: server.address().port };
}

/** Starts a run whose subtasks go to the workers that `startWorker` connects. */
export async function startPooledRun(fixture, job = {}) {
  const { server, port } = await startServer();
  await once(server.close(), 'close');
  const started = await fixture.start({
    data: { rows: createNumberedRows(300) },
    templates: { echo: { prompt: '{{ text }}', retries: 0 } },
    steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
    model: job.models ? {} : { limits: { concurrency: 10 } },
    ...job,
    host: {
      executor: (spec) =>
        new WorkerPool({
          spec,
          server: createHttpsServer(TEST_CREDENTIALS),
          port,
          admit: async (token) => token === 'valid',
        }),
    },
  });
  const startWorker = ({ managerPort = port, token = 'valid', signal = new AbortController().signal, ...peer } = {}) =>
    runWorkerSession({
      ...TEST_PEER,
      ...peer,
      url: `wss://127.0.0.1:${managerPort}`,
      token,
      readKey: async () => undefined,
      signal,
    });
  return { ...started, port, startWorker };
}

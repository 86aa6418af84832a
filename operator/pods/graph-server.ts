import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  createEmptyHistogram,
  GRAPH_PORT,
  type Heartbeat,
  type QueryStats,
  type ServingSpec,
} from '../api/internal/protocol.ts';
import type { Controls } from '../api/internal/run.ts';
import { log } from '../common/log.ts';
import { createGraphApi } from '../serving/api.ts';
import { GraphService } from '../serving/graph-service.ts';
import { HeartbeatLoop } from '../serving/heartbeat-loop.ts';
import { operatorClient, readAssignment, readSecret } from './runtime.ts';
import { startTlsListener } from './tls.ts';

// Endpoint removal reaches the nodes after SIGTERM, and they route new connections to the pod until then.
const DRAIN_DELAY_MS = 6000;
// Without a final heartbeat, the operator counts the pod's unused budget grants as spent.
const FINAL_HEARTBEAT_TIMEOUT_MS = 30_000;

export async function runGraphServer(): Promise<void> {
  const { name, workflow, models, concurrency, key, tlsSecret } = await readAssignment<ServingSpec>();
  const service = new GraphService(workflow, models, (ref) => readSecret(ref.name, ref.key));
  const stats: QueryStats = { counts: {}, latencies: createEmptyHistogram() };
  const identity = { address: process.env.APWA_POD_IP!, process: randomUUID() };
  const heartbeatLoop = new HeartbeatLoop(service.limiter, async (traffic) => {
    const message: Heartbeat = { ...identity, ...traffic, queries: stats };
    return (await operatorClient.requestJson<Controls>('POST', 'heartbeat', message))!;
  });
  await heartbeatLoop.start();
  const server = createGraphApi({
    stats,
    name,
    service,
    concurrency,
    key: key && (() => readSecret(key.name, key.key)),
  }).listen(GRAPH_PORT);
  const servers = tlsSecret ? [server, await startTlsListener(server, tlsSecret)] : [server];
  log.info({ graph: name }, 'serving');

  await once(process, 'SIGTERM');
  // `Connection: close` makes each client reconnect. Closing an idle socket instead could race with a request.
  server.prependListener('request', (_request, response) => response.setHeader('connection', 'close'));
  await sleep(DRAIN_DELAY_MS);
  await Promise.all(servers.map((listener) => once(listener.close(), 'close')));
  await Promise.race([heartbeatLoop.stop(), sleep(FINAL_HEARTBEAT_TIMEOUT_MS)]);
}

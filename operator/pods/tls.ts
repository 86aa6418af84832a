import type { Server as HttpServer } from 'node:http';
import type { Server } from 'node:https';
import { createSecureContext } from 'node:tls';
import { ValidationError } from '../api/errors.ts';
import { GRAPH_TLS_PORT } from '../api/internal/protocol.ts';
import { createRenewingServer, RENEWAL_INTERVAL_MS, type TlsCredentials } from '../common/tls.ts';
import { operatorClient, readSecret } from './runtime.ts';

const SECRET_RELOAD_INTERVAL_MS = 10_000;

/** Creates the server for a manager's workers, with a certificate that the operator issues for this pod. */
export function createManagerServer(): Promise<Server> {
  return createRenewingServer(
    async () => (await operatorClient.requestJson<TlsCredentials>('POST', 'certificates'))!,
    RENEWAL_INTERVAL_MS,
  );
}

async function readTlsSecret(name: string): Promise<TlsCredentials> {
  const createError = (cause: string): ValidationError =>
    new ValidationError('InvalidCertificate', `The Secret "${name}" in spec.serve.tls.secretName ${cause}.`);
  const [cert, key] = await Promise.all([readSecret(name, 'tls.crt'), readSecret(name, 'tls.key')]);
  if (!cert || !key) throw createError('does not exist, or lacks tls.crt or tls.key');
  try {
    createSecureContext({ cert, key });
  } catch (error) {
    throw createError(`has no matching PEM certificate and key (${(error as NodeJS.ErrnoException).code})`);
  }
  return { cert, key };
}

/** Serves the request listeners of `server` on GRAPH_TLS_PORT too. The kubelet updates the Secret's files in place. */
export async function startTlsListener(server: HttpServer, secretName: string): Promise<Server> {
  const tlsServer = await createRenewingServer(
    () => readTlsSecret(secretName),
    SECRET_RELOAD_INTERVAL_MS,
    (request, response) => server.emit('request', request, response),
  );
  return tlsServer.listen(GRAPH_TLS_PORT);
}

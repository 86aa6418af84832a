import type { IncomingMessage } from 'node:http';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { ApwaError } from '../api/errors.ts';
import { API_PORT } from '../api/internal/protocol.ts';

// The API server has no status code or reason for a dial timeout, so only its message identifies one.
const DIAL_TIMEOUT = /error trying to reach service.*(i\/o timeout|timed out|deadline exceeded)/;

/** Returns the body of a response from the API server's service proxy. Throws if the proxy's connection timed out. */
export async function checkProxyResponse(response: IncomingMessage): Promise<Readable> {
  if (response.statusCode !== 503) return response;
  const body = await buffer(response);
  if (!DIAL_TIMEOUT.test(body.toString())) return Readable.from([body]);
  throw new ApwaError(
    'StoreUnavailable',
    `The Kubernetes API server timed out connecting to the operator's pod. A firewall may block it, as on a private GKE ` +
      `cluster: allow TCP port ${API_PORT} from the control plane to the nodes and pods.`,
  );
}

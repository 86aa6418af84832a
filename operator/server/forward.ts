import type { RequestListener } from 'node:http';
import { Agent, request as send } from 'node:https';
import { pipeline } from 'node:stream';
import type { TlsPeer } from '../common/tls.ts';
import type { Leader } from '../kube/leader-election.ts';

const FORWARDED_HEADER = 'x-apwa-forwarded';

/** Forwards requests to the leader, which alone holds the run registry. Without a leader, callers get 503 and retry. */
export function createLeaderProxy(getLeader: () => Leader | undefined, port: number, peer: TlsPeer): RequestListener {
  // `timeout` closes idle connections before the leader's keep-alive timeout does.
  const agent = new Agent({ keepAlive: true, timeout: 4000, ...peer });
  return (request, response) => {
    const sendUnavailable = (): void => {
      request.resume();
      if (response.headersSent) response.destroy();
      else response.writeHead(503).end();
    };
    const leader = getLeader();
    if (!leader || request.headers[FORWARDED_HEADER]) return sendUnavailable();
    const { method, url: path } = request;
    const headers = { ...request.headers, [FORWARDED_HEADER]: '1' };
    const upstreamRequest = send(
      { host: leader.address, port, method, path, headers, agent, signal: leader.deposed },
      (upstreamResponse) =>
        pipeline(
          upstreamResponse,
          response.writeHead(upstreamResponse.statusCode!, upstreamResponse.headers),
          () => {},
        ),
    );
    request.pipe(upstreamRequest.on('error', sendUnavailable));
    response.on('close', () => {
      if (!response.writableFinished || !request.complete) upstreamRequest.destroy();
    });
  };
}

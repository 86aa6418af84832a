import type { RequestListener } from 'node:http';
import { createServer, type Server } from 'node:https';
import { log } from './log.ts';

/** A certificate chain and its private key, both in PEM. */
export interface TlsCredentials {
  cert: string;
  key: string;
}

/** What a client requires of its server: a certificate for `servername` that chains to the root certificate `ca`. */
export interface TlsPeer {
  ca: string;
  servername: string;
}

export const CERTIFICATE_LIFETIME_MS = 30 * 86_400_000;
/** A small fraction of the lifetime, so that many consecutive renewals can fail before a certificate expires. */
export const RENEWAL_INTERVAL_MS = 86_400_000;

/** Creates a server that calls `loadCredentials` again every `intervalMs`. Open connections are not affected. */
export async function createRenewingServer(
  loadCredentials: () => Promise<TlsCredentials>,
  intervalMs: number,
  listener?: RequestListener,
): Promise<Server> {
  const server = createServer(await loadCredentials(), listener);
  const renewCredentials = async (): Promise<void> => {
    try {
      server.setSecureContext(await loadCredentials());
    } catch (error) {
      const { code, reason } = error as { code?: string; reason?: string };
      log.warn({ code, reason }, 'certificate renewal failed; the previous certificate stays in use');
    }
  };
  const timer = setInterval(() => void renewCredentials(), intervalMs).unref();
  return server.on('close', () => clearInterval(timer));
}

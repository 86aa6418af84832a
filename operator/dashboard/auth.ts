import { hash, timingSafeEqual } from 'node:crypto';
import type { RequestHandler } from 'express';

/** Admits a request that has `token` in its query, or the cookie that such a request sets. */
export function requireToken(token: string): RequestHandler {
  const expectedDigest = hash('sha256', token, 'buffer');
  const isToken = (value: unknown): boolean =>
    typeof value === 'string' && timingSafeEqual(hash('sha256', value, 'buffer'), expectedDigest);
  return (request, response, next) => {
    // Browsers share cookies between ports, so two dashboards need different names.
    const cookieName = `apwa-dashboard-${request.socket.localPort}`;
    const cookie = new RegExp(`(?:^|; )${cookieName}=([^;]*)`).exec(request.headers.cookie ?? '')?.[1];
    if (isToken(request.query.token)) response.cookie(cookieName, token, { httpOnly: true, sameSite: 'strict' });
    else if (!isToken(cookie)) {
      response.status(401).type('text').send('Open the URL that `apwa dashboard` printed, including its token.');
      return;
    }
    next();
  };
}

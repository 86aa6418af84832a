import express, { type Express, type NextFunction, type Request, type Response } from 'express';
import { getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import { SCRIPT, STYLE } from './assets.ts';
import { requireToken } from './auth.ts';
import { type DashboardSource, markup, type Page, renderLink } from './components.ts';
import { buildFailuresPage, buildSubtaskPage } from './failure-pages.ts';
import { buildJobPage } from './job-page.ts';
import { buildGraphPage, buildOverviewPage, buildTablePage } from './pages.ts';

const HEADERS = {
  'content-security-policy':
    "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'",
  'x-content-type-options': 'nosniff',
  'referrer-policy': 'no-referrer',
  'cache-control': 'no-store',
};

function renderDocument(source: DashboardSource, { breadcrumbs, body, live }: Page): string {
  const breadcrumbLinks = breadcrumbs.map(
    ([title, path]) => markup`<span>/</span>${path ? renderLink(path, title) : markup`<h1>${title}</h1>`}`,
  );
  return markup`<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>${breadcrumbs.at(-1)?.[0] ?? source.title} · apwa</title><link rel="icon" href="data:,"><link rel="stylesheet" href="/style.css">
${live && markup`<script src="/live.js" defer></script>`}</head><body>
<header><a class="brand" href="/">apwa</a>${breadcrumbLinks}<span class="source">${source.title}</span><b class="disconnected" hidden>Not connected</b></header>
<main>${body}</main></body></html>`.markup;
}

/** The read-only web view. Pages are rendered on the server, so the browser gets no cluster credential and no API. */
export function createDashboard(source: DashboardSource, token: string): Express {
  const app = express().disable('x-powered-by');
  const addRoute = (
    path: string,
    buildPage: (params: Record<string, string>, request: Request) => Promise<Page>,
  ): void =>
    void app.get(
      path,
      async (request, response) =>
        void response.send(renderDocument(source, await buildPage(request.params as Record<string, string>, request))),
    );

  app.use((_request, response, next) => {
    response.set(HEADERS);
    next();
  });
  app.use(requireToken(token));
  app.get('/style.css', (_request, response) => void response.type('css').send(STYLE));
  app.get('/live.js', (_request, response) => void response.type('js').send(SCRIPT));
  addRoute('/', () => buildOverviewPage(source));
  addRoute('/jobs/:name', ({ name }) => buildJobPage(source, name!));
  addRoute('/jobs/:name/failures/:step/:reason', ({ name, step, reason }, { query }) =>
    buildFailuresPage(source, name!, step!, reason!, Number(query.from) || 0),
  );
  addRoute('/jobs/:name/failures/:step/:reason/:index', ({ name, step, reason, index }) =>
    buildSubtaskPage(source, name!, step!, reason!, Number(index)),
  );
  addRoute('/tables/:name', ({ name }) => buildTablePage(source, name!));
  addRoute('/graphs/:name', ({ name }) => buildGraphPage(source, name!));

  return app.use((error: unknown, _request: Request, response: Response, _next: NextFunction) => {
    const { reason, message } = getPublicErrorInfo(error);
    response
      .status(error instanceof ValidationError ? 404 : 502)
      .send(renderDocument(source, { breadcrumbs: [[reason]], body: markup`<p class="headline">${message}</p>` }));
  });
}

import { getLastState } from '../api/conditions.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import type { Counts } from '../api/v1alpha1/status.ts';
import type { Json } from '../common/json.ts';
import { formatInteger } from '../common/text.ts';
import type { Store } from '../store/store.ts';
import type { Tables } from '../tables/tables.ts';

/** Escaped HTML. Only the `markup` tag creates it, so any other value in a page is escaped as text. */
export class Html {
  readonly markup: string;

  constructor(markup: string) {
    this.markup = markup;
  }
}

export type Content = Html | string | number | false | null | undefined | Content[];

function serializeContent(content: Content): string {
  if (content instanceof Html) return content.markup;
  if (Array.isArray(content)) return content.map(serializeContent).join('');
  if (content === false || content === null || content === undefined) return '';
  return String(content).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

export function markup(parts: TemplateStringsArray, ...values: Content[]): Html {
  return new Html(parts.reduce((html, part, i) => html + serializeContent(values[i - 1]) + part));
}

const MAX_CELL_LENGTH = 240;

export function buildPath(...segments: (string | number)[]): string {
  return `/${segments.map(encodeURIComponent).join('/')}`;
}

export function renderLink(path: string, content: Content): Html {
  return markup`<a href="${path}">${content}</a>`;
}

export function renderCard(title: string, ...body: Content[]): Html {
  return markup`<section><h2>${title}</h2><div class="card">${body}</div></section>`;
}

/** A number is right-aligned. */
export function renderTable(headings: string[], rows: Content[][]): Html {
  if (!rows.length) return markup`<p class="quiet">None.</p>`;
  const isNumeric = headings.map((_, i) => rows.some((row) => typeof row[i] === 'number'));
  const getCellClass = (i: number): string => (isNumeric[i] ? 'number' : '');
  const renderCells = (row: Content[]): Html[] =>
    row.map(
      (cell, i) => markup`<td class="${getCellClass(i)}">${typeof cell === 'number' ? formatInteger(cell) : cell}</td>`,
    );
  return markup`<table><thead><tr>${headings.map((heading, i) => markup`<th class="${getCellClass(i)}">${heading}</th>`)}</tr></thead><tbody>${rows.map((row) => markup`<tr>${renderCells(row)}</tr>`)}</tbody></table>`;
}

export function renderFigures(entries: [name: string, value: Content][]): Html {
  return markup`<dl class="figures">${entries.map(([name, value]) => value !== undefined && markup`<div><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

export function renderPreformatted(text: string): Html {
  return markup`<pre>${text}</pre>`;
}

export function formatCell(value: Json | undefined): string {
  return typeof value === 'string' ? value : JSON.stringify(value ?? null);
}

export function truncateCell(value: Json | undefined): string {
  const text = formatCell(value);
  return text.length > MAX_CELL_LENGTH ? `${text.slice(0, MAX_CELL_LENGTH).toWellFormed()}…` : text;
}

export function renderBadge(object: Resource<Kind>): Html {
  const state = getLastState(object);
  const terminalCondition = object.status?.conditions?.find(
    ({ type }) => type === 'Complete' || type === 'Failed',
  )?.type;
  return markup`<span class="badge ${terminalCondition ?? state?.phase}">${terminalCondition ?? state?.reason ?? 'New'}</span>`;
}

export function renderHeadline(object: Resource<Kind>): Html {
  return markup`<p class="headline">${renderBadge(object)} ${getLastState(object)?.message}</p>`;
}

export function renderProgressBar({ succeeded, failed, total }: Pick<Counts, 'succeeded' | 'failed' | 'total'>): Html {
  const toPercent = (count: number): number => (total ? (100 * count) / total : 0);
  // One failure in a million must still be visible.
  const failedPercent = failed && Math.max(2, toPercent(failed));
  return markup`<span class="progress"><svg class="bar" viewBox="0 0 100 6" preserveAspectRatio="none" aria-hidden="true"><rect class="good" width="${toPercent(succeeded)}" height="6"/><rect class="bad" x="${Math.min(toPercent(succeeded), 100 - failedPercent)}" width="${failedPercent}" height="6"/></svg>${formatInteger(succeeded + failed)} of ${formatInteger(total)}</span>`;
}

/** What the dashboard shows: a namespace, with the viewer's permissions, or a local state directory. */
export interface DashboardSource {
  title: string;
  store: Store;
  tables: Tables;
  list<K extends Kind>(kind: K): Promise<Resource<K>[]>;
  find<K extends Kind>(kind: K, name: string): Promise<Resource<K>>;
}

export interface Page {
  /** The ancestor pages, followed by this page's title. */
  breadcrumbs: [title: string, path?: string][];
  body: Content;
  /** Whether it is fetched again every two seconds. */
  live?: boolean;
}

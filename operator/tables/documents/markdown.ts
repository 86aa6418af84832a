import type { Element, ElementContent, Nodes, Properties } from 'hast';
import { fromHtml } from 'hast-util-from-html';
import { toMdast } from 'hast-util-to-mdast';
import { gfmToMarkdown } from 'mdast-util-gfm';
import { type Options, toMarkdown } from 'mdast-util-to-markdown';

/** The converter omits `menu` and `math`, and escapes the character next to emphasis, as in `**Total:**&#x35;`. */
const PLAIN_TAG = /^(menu|math|b|strong|i|em|u|mark)$/;
const OMITTED_TAGS = new Set(['annotation', 'annotation-xml', 'noscript']);
const TABLE_PART = /^(table|thead|tbody|tfoot|tr|td|th|caption)$/;
const BLOCK_TAG = /^(p|div|li|ul|ol|dl|dt|dd|pre|blockquote|br|hr)$/;
/** The converter allocates a cell for each position that a span covers. */
const MAX_SPAN = 100;

const MARKDOWN_OPTIONS: Options = {
  bullet: '-',
  rule: '-',
  extensions: [gfmToMarkdown({ tablePipeAlign: false })],
  handlers: {
    // The reader is a model, so text is not escaped. Only a "|" in a cell would change the structure.
    text: ({ value }: { value: string }, _parent, state) =>
      state.stack.includes('tableCell') ? value.replaceAll('|', '\\|').replaceAll('\n', ' ') : value,
    break: () => '\n',
  },
};

const createText = (value: string): ElementContent => ({ type: 'text', value });

function createElement(tagName: string, children: ElementContent[], properties: Properties = {}): Element {
  return { type: 'element', tagName, properties, children };
}

function hasDescendant(node: Element, tagPattern: RegExp): boolean {
  return node.children.some(
    (child) => child.type === 'element' && (tagPattern.test(child.tagName) || hasDescendant(child, tagPattern)),
  );
}

/** A Markdown cell is one line, so a table that arranges headings or other tables is read as a sequence of blocks. */
function isLayoutTable(table: Element): boolean {
  return String(table.properties.role) === 'presentation' || hasDescendant(table, /^(table|h[1-6])$/);
}

function isHidden({ tagName, properties }: Element): boolean {
  return OMITTED_TAGS.has(tagName) || (tagName === 'input' && properties.type === 'hidden');
}

function listSelectedOptions(node: ElementContent): Element[] {
  if (node.type !== 'element') return [];
  if (node.tagName !== 'option') return node.children.flatMap(listSelectedOptions);
  return node.properties.selected ? [node] : [];
}

/** Rewrites the elements whose text or values the converter would drop, merge or invent. */
function rewriteNode(node: ElementContent, context: 'flow' | 'layoutTable' | 'dataTable'): ElementContent[] {
  if (node.type !== 'element') return [node];
  if (isHidden(node)) return [];
  const { tagName, properties } = node;
  if (tagName === 'table') context = isLayoutTable(node) ? 'layoutTable' : 'dataTable';
  const children = node.children.flatMap((child) => rewriteNode(child, context));
  if (context === 'layoutTable' && TABLE_PART.test(tagName)) return [createElement('div', children)];
  if (context === 'dataTable' && BLOCK_TAG.test(tagName)) return [createText(' '), ...children, createText(' ')];
  switch (tagName) {
    case 'table': {
      const captions = children.filter((child) => child.type === 'element' && child.tagName === 'caption');
      return [...captions.map((caption) => createElement('p', (caption as Element).children)), { ...node, children }];
    }
    case 'td':
    case 'th': {
      const [colSpan, rowSpan] = [properties.colSpan, properties.rowSpan].map((span) => Number(span) || 1);
      return [createElement(tagName, children, { colSpan: Math.min(colSpan!, MAX_SPAN), rowSpan })];
    }
    case 'img':
      return properties.alt ? [createText(`[Image: ${String(properties.alt)}]`)] : [];
    case 'a':
      return /^\s*(#|javascript:|data:|$)/i.test(String(properties.href ?? '')) ? children : [{ ...node, children }];
    case 'sup':
      // Without a mark, 10<sup>3</sup> would read as 103.
      return [createText('^'), ...children];
    case 'input':
      // A placeholder is not a value, and a disabled input still shows its value.
      return [{ ...node, properties: { ...properties, placeholder: undefined, disabled: undefined } }];
    case 'select':
      return listSelectedOptions(node).flatMap((option, index) => [createText(index ? ', ' : ''), ...option.children]);
    default:
      return [{ ...node, tagName: PLAIN_TAG.test(tagName) ? 'span' : tagName, children }];
  }
}

export function convertHtmlToMarkdown(html: string): string {
  const { children } = fromHtml(html);
  const tree: Nodes = {
    type: 'root',
    children: children.flatMap((child) => (child.type === 'element' ? rewriteNode(child, 'flow') : [])),
  };
  return toMarkdown(toMdast(tree), MARKDOWN_OPTIONS).trim();
}

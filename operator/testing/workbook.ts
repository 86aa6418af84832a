import { strToU8, zipSync } from 'fflate';

/** Text, a number, an empty cell, a number with a format, or the attributes and content of a `c` element. */
type Cell = string | number | null | { value: number; format: string } | { attributes?: string; xml: string };

interface SheetSpec {
  name?: string;
  state?: string;
  rows: Cell[][];
  merges?: string[];
}

const RELATIONSHIPS = 'http://schemas.openxmlformats.org/officeDocument/2006/relationships';
const MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"';

const escapeXml = (text: string): string => text.replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);

function formatRelationships(targets: [type: string, target: string][]): string {
  const elements = targets.map(
    ([type, target], index) => `<Relationship Id="rId${index}" Type="${RELATIONSHIPS}/${type}" Target="${target}"/>`,
  );
  return `<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">${elements.join('')}</Relationships>`;
}

export function createZip(files: Record<string, string | Uint8Array>): Uint8Array {
  const entries = Object.entries(files).map(([name, data]) => [name, typeof data === 'string' ? strToU8(data) : data]);
  return zipSync(Object.fromEntries(entries) as Record<string, Uint8Array>, { level: 1 });
}

/** A workbook laid out as Excel saves it, with shared strings. `properties` is XML for the workbook element. */
export function createWorkbook(sheets: SheetSpec[], properties: string = ''): Uint8Array {
  const strings = new Map<string, number>();
  const formats = new Map<string, number>();
  const formatCell = (cell: Cell, reference: string): string => {
    if (cell === null) return '';
    if (typeof cell === 'number') return `<c r="${reference}"><v>${cell}</v></c>`;
    if (typeof cell === 'string')
      return `<c r="${reference}" t="s"><v>${strings.getOrInsert(cell, strings.size)}</v></c>`;
    if ('xml' in cell) return `<c r="${reference}" ${cell.attributes ?? ''}>${cell.xml}</c>`;
    return `<c r="${reference}" s="${formats.getOrInsert(cell.format, formats.size + 1)}"><v>${cell.value}</v></c>`;
  };
  const formatRow = (cells: Cell[], rowIndex: number): string =>
    `<row r="${rowIndex + 1}">${cells.map((cell, index) => formatCell(cell, `${String.fromCharCode(65 + index)}${rowIndex + 1}`)).join('')}</row>`;
  const sheetParts = sheets.map(({ rows, merges }, index): [string, string] => {
    const mergeList = merges
      ? `<mergeCells>${merges.map((ref) => `<mergeCell ref="${ref}"/>`).join('')}</mergeCells>`
      : '';
    const xml = `<worksheet ${MAIN}><sheetData>${rows.map(formatRow).join('')}</sheetData>${mergeList}</worksheet>`;
    return [`xl/worksheets/sheet${index + 1}.xml`, xml];
  });
  const sheetList = sheets.map(
    ({ name, state = 'visible' }, index) =>
      `<sheet name="${name ?? `Sheet${index + 1}`}" sheetId="${index + 1}" state="${state}" r:id="rId${index}"/>`,
  );
  const formatList = [...formats].map(
    ([code, id]) => `<numFmt numFmtId="${200 + id}" formatCode="${escapeXml(code)}"/>`,
  );
  const styleList = [...formats].map(([, id]) => `<xf numFmtId="${200 + id}"/>`);
  return createZip({
    '[Content_Types].xml': '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"/>',
    '_rels/.rels': formatRelationships([['officeDocument', 'xl/workbook.xml']]),
    'xl/workbook.xml': `<workbook ${MAIN} xmlns:r="${RELATIONSHIPS}">${properties}<sheets>${sheetList.join('')}</sheets></workbook>`,
    'xl/_rels/workbook.xml.rels': formatRelationships([
      ...sheetParts.map(([path]): [string, string] => ['worksheet', `/${path}`]),
      ['sharedStrings', 'sharedStrings.xml'],
      ['styles', 'styles.xml'],
    ]),
    ...Object.fromEntries(sheetParts),
    'xl/sharedStrings.xml': `<sst ${MAIN}>${[...strings.keys()].map((text) => `<si><t>${escapeXml(text)}</t></si>`).join('')}</sst>`,
    'xl/styles.xml': `<styleSheet ${MAIN}><numFmts>${formatList.join('')}</numFmts><cellXfs><xf numFmtId="0"/>${styleList.join('')}</cellXfs></styleSheet>`,
  });
}

import { posix } from 'node:path';
import { getFormatFromId } from 'numfmt';
import { formatInteger } from '../../common/text.ts';
import type { ZipArchive } from '../formats/zip.ts';
import type { Spool } from '../spool.ts';
import { createNumberFormatter, formatGeneral, type NumberFormatter } from './number-format.ts';
import { type Attributes, createInvalidWorkbookError, decodeUtf8, readXml, TextCollector } from './xml.ts';

// Excel allows 65,490 cell styles.
const MAX_METADATA_ELEMENTS = 500_000;
const MAX_SHARED_STRINGS = 20_000_000;
// Shared strings past this budget stay on disk. The overhead approximates a string's header and its XML tags.
const SHARED_STRING_BUDGET = 96 * 2 ** 20;
const SHARED_STRING_OVERHEAD = 48;

export interface Sheet {
  name: string;
  isHidden: boolean;
  /** The name of its ZIP entry. */
  partName: string;
}

/** The parts of a workbook that the cells of every sheet refer to. */
export interface Workbook {
  name: string;
  sheets: Sheet[];
  /** Whether the writer asks for every formula to be calculated when the workbook is opened. */
  needsCalculation: boolean;
  readPart(partName: string): AsyncIterable<string>;
  getSharedString(index: number): string | undefined;
  getNumberFormatter(styleIndex: number): NumberFormatter;
}

function isTrue(value: string | undefined): boolean {
  return value === '1' || value === 'true';
}

function readPart(archive: ZipArchive, partName: string): AsyncIterable<string> {
  const entry =
    archive.entries.get(partName) ??
    archive.entries.entries().find(([name]) => name.toLowerCase() === partName.toLowerCase())?.[1];
  if (!entry) throw createInvalidWorkbookError(archive.name, `is not a complete workbook: it lacks ${partName}`);
  return decodeUtf8(archive.readEntry(entry));
}

/** The attributes of the elements at each of `paths`, which have the form `parent/child`. */
async function readElements(archive: ZipArchive, partName: string, ...paths: string[]): Promise<Attributes[][]> {
  const location = `${archive.name}/${partName}`;
  const matches = paths.map((): Attributes[] => []);
  const ancestors: string[] = [];
  await readXml(readPart(archive, partName), location, {
    onOpen(name, attributes) {
      const count = matches[paths.indexOf(`${ancestors.at(-1)}/${name}`)]?.push(attributes) ?? 0;
      if (count > MAX_METADATA_ELEMENTS)
        throw createInvalidWorkbookError(location, `has over ${formatInteger(MAX_METADATA_ELEMENTS)} ${name} elements`);
      ancestors.push(name);
    },
    onClose: () => void ancestors.pop(),
  });
  return matches;
}

interface Relationship {
  id: string | undefined;
  type: string;
  partName: string;
}

async function readRelationships(archive: ZipArchive, sourcePartName: string): Promise<Relationship[]> {
  const { dir, base } = posix.parse(sourcePartName);
  const [elements] = await readElements(
    archive,
    posix.join(dir, '_rels', `${base}.rels`),
    'Relationships/Relationship',
  );
  return elements!.map(({ Id, Type = '', Target = '' }) => ({
    id: Id,
    type: posix.basename(Type),
    partName: posix.resolve('/', dir, Target).slice(1),
  }));
}

function findPartName(relationships: Relationship[], type: string): string | undefined {
  return relationships.find((relationship) => relationship.type === type)?.partName;
}

async function readSharedStrings(
  archive: ZipArchive,
  partName: string | undefined,
  spool: Spool,
): Promise<Workbook['getSharedString']> {
  /** A number is a handle in `spool`. */
  const strings: (string | number)[] = [];
  let remainingBudget = SHARED_STRING_BUDGET;
  const collector = new TextCollector(archive.name);
  if (partName) {
    await readXml(readPart(archive, partName), `${archive.name}/${partName}`, {
      onOpen: (name) => collector.onOpen(name),
      onText: (text) => collector.onText(text),
      onClose(name) {
        collector.onClose(name);
        if (name !== 'si') return;
        const text = collector.takeText();
        remainingBudget -= text.length + SHARED_STRING_OVERHEAD;
        if (strings.push(remainingBudget > 0 ? text : spool.add([text])) > MAX_SHARED_STRINGS)
          throw createInvalidWorkbookError(archive.name, `has over ${formatInteger(MAX_SHARED_STRINGS)} strings`);
      },
    });
  }
  return (index) => {
    const entry = strings[index];
    return typeof entry === 'number' ? spool.read(entry)[0]! : entry;
  };
}

async function readNumberFormats(
  archive: ZipArchive,
  partName: string | undefined,
  epoch1904: boolean,
): Promise<Workbook['getNumberFormatter']> {
  if (!partName) return () => formatGeneral;
  const [customFormats, styles] = await readElements(archive, partName, 'numFmts/numFmt', 'cellXfs/xf');
  const patterns = new Map(customFormats!.map(({ numFmtId, formatCode }) => [numFmtId, formatCode]));
  const formatters = new Map<number, NumberFormatter>();
  const createFormatter = (styleIndex: number): NumberFormatter => {
    const id = styles![styleIndex]?.numFmtId ?? '0';
    return createNumberFormatter(patterns.get(id) ?? getFormatFromId(Number(id)), epoch1904);
  };
  return (styleIndex) => formatters.getOrInsertComputed(styleIndex, createFormatter);
}

export async function openWorkbook(archive: ZipArchive, stringSpool: Spool): Promise<Workbook> {
  const partName = findPartName(await readRelationships(archive, ''), 'officeDocument');
  if (!partName?.endsWith('.xml')) throw createInvalidWorkbookError(archive.name, 'is not an .xlsx workbook');
  const relationships = await readRelationships(archive, partName);
  const worksheetParts = new Map(
    relationships.filter(({ type }) => type === 'worksheet').map(({ id, partName }) => [id, partName]),
  );
  const [sheetElements, properties, calculation] = await readElements(
    archive,
    partName,
    'sheets/sheet',
    'workbook/workbookPr',
    'workbook/calcPr',
  );
  // A chart sheet has no worksheet part.
  const sheets = sheetElements!.flatMap(({ name = '', state = 'visible', ...attributes }) => {
    const partName = worksheetParts.get(Object.entries(attributes).find(([key]) => key.endsWith(':id'))?.[1]);
    return partName ? [{ name, isHidden: state !== 'visible', partName }] : [];
  });
  if (sheets.length === 0) throw createInvalidWorkbookError(archive.name, 'has no worksheet');
  const epoch1904 = isTrue(properties![0]?.date1904);
  return {
    name: archive.name,
    sheets,
    needsCalculation: isTrue(calculation![0]?.fullCalcOnLoad),
    readPart: (name) => readPart(archive, name),
    getSharedString: await readSharedStrings(archive, findPartName(relationships, 'sharedStrings'), stringSpool),
    getNumberFormatter: await readNumberFormats(archive, findPartName(relationships, 'styles'), epoch1904),
  };
}

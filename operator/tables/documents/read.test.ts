import { hash } from 'node:crypto';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { describe, expect, test } from '@jest/globals';
import { createCanvas, loadImage } from '@napi-rs/canvas';
import UTIF from 'utif2';
import { format } from '../../api/v1alpha1/table.ts';
import { readImage } from '../../store/images.ts';
import { createDocx, createEncryptedPdf, createImage, createPdf, drawScan } from '../../testing/documents.ts';
import { createTablesFixture } from '../../testing/tables.ts';
import { DocumentParser } from './parser.ts';
import { NO_TEXT_LAYER_MARKER } from './read.ts';

const { load, readAllRows, store, tables, createDirectory } = createTablesFixture();

const createParagraph = (text, style) =>
  `<w:p>${style ? `<w:pPr><w:pStyle w:val="${style}"/></w:pPr>` : ''}<w:r><w:t>${text}</w:t></w:r></w:p>`;
const createTableRow = (...cells) =>
  `<w:tr>${cells.map((cell) => `<w:tc>${createParagraph(cell)}</w:tc>`).join('')}</w:tr>`;

function drawColumns(page) {
  page.drawText('Annual report', { x: 60, y: 780, size: 24 });
  // The lines alternate between the columns in the content stream.
  for (let line = 0; line < 20; line++) {
    for (const [column, x] of [
      ['left', 60],
      ['right', 320],
    ])
      page.drawText(`this is line ${column}${line} of a long running paragraph`, { x, y: 740 - 14 * line });
  }
}

function drawTable(page) {
  const rows = [
    ['Item', 'Quantity', 'Price'],
    ['Widget', '2', '19.99'],
    ['Gadget', '1', '5.00'],
    ['Bolt', '40', '0.10'],
  ];
  rows.forEach((cells, row) =>
    cells.forEach((cell, column) => page.drawText(cell, { x: 60 + 150 * column, y: 740 - 18 * row })),
  );
}

function drawForm(page) {
  page.drawText('Application', { x: 60, y: 780 });
  const form = page.doc.getForm();
  const name = form.createTextField('Name');
  name.setText('Zoë');
  name.addToPage(page, { y: 700 });
  const consent = form.createCheckBox('Consent');
  consent.addToPage(page, { y: 600 });
  consent.check();
  form.createCheckBox('Newsletter').addToPage(page, { y: 500 });
  const plan = form.createRadioGroup('Plan');
  ['Basic', 'Premium'].forEach((option, index) => plan.addOptionToPage(option, page, { x: 100 * index, y: 400 }));
  plan.select('Premium');
}

async function readCornerColors({ digest }) {
  const image = await loadImage(await readImage(store, digest));
  const context = createCanvas(2, 2).getContext('2d');
  context.imageSmoothingEnabled = false;
  context.drawImage(image, 0, 0, 2, 2);
  const { data } = context.getImageData(0, 0, 2, 2);
  return [0, 4, 8, 12].map((offset) => (data[offset] < 128 ? 'black' : data[offset + 1] < 128 ? 'red' : 'white'));
}

describe('text', () => {
  test('a directory mixes formats, and keeps reading order, headings, tables and form values', async () => {
    const rows = await readAllRows(
      load(
        {
          'a.PDF': await createPdf([drawColumns, '', drawTable, drawForm]),
          'b.docx': await createDocx(
            `${createParagraph('Terms', 'Heading1')}<w:tbl>${createTableRow('Item', 'Price')}${createTableRow('a|b', '007')}</w:tbl>`,
            createParagraph('Contract 77'),
          ),
          'c.html.gz': gzipSync(Buffer.from('<meta charset="windows-1252"><h2>Caf\xe9</h2>', 'latin1')),
          'd.md': '# Title\r\n\r\n<b>as typed</b>',
        },
        { format: { split: 'page' } },
      ),
    );
    expect(rows.map(({ file, index }) => [file, index].join(' '))).toEqual([
      ...[0, 1, 2, 3].map((index) => `a.PDF ${index}`),
      'b.docx 0',
      'c.html.gz 0',
      'd.md 0',
    ]);
    const [columns, blank, table, form, docx, html, markdown] = rows.map(({ text }) => text);
    expect(columns).toMatch(/^# Annual report\n/);
    expect(columns.match(/(left|right)\d+/g)).toEqual(
      ['left', 'right'].flatMap((column) => Array.from({ length: 20 }, (_, line) => column + line)),
    );
    expect(blank).toBe('');
    expect(table).toContain('| Widget | 2 | 19.99 |');
    expect(form).toContain('- Name: Zoë\n- Consent: [x]\n- Newsletter: [ ]\n- Plan: Premium');
    expect(docx).toMatch(/^Contract 77\n\n# Terms\n\n[^]*\| Item \| Price \|\n[^]*\| a\\\|b \| 007 \|$/);
    expect([html, markdown]).toEqual(['## Café', '# Title\n\n<b>as typed</b>']);
  });

  test('right-to-left text is in logical order', async () => {
    // The font maps the digits 1 to 6 to the first Hebrew letters. A page holds its glyphs from left to right.
    const cmap =
      'begincmap 1 begincodespacerange <00> <ff> endcodespacerange 3 beginbfrange <20> <20> <0020> <31> <36> <05d0> <41> <7a> <0041> endbfrange endcmap';
    const drawHebrew = (page) => {
      const { context } = page.doc;
      const font = context.obj({
        Type: 'Font',
        Subtype: 'Type1',
        BaseFont: 'Helvetica',
        ToUnicode: context.register(context.stream(cmap)),
      });
      const fontName = page.node.newFontDictionary('F', context.register(font));
      page.node.addContentStream(
        context.register(context.stream(`BT ${fontName} 12 Tf 300 700 Td (654 Bolt 4321 321) Tj ET`)),
      );
    };
    const [{ text }] = await readAllRows(load({ 'a.pdf': await createPdf([drawHebrew]) }));
    expect(text).toContain('\u05d0\u05d1\u05d2 \u05d0\u05d1\u05d2\u05d3 Bolt \u05d3\u05d4\u05d5');
  });

  test('format.type: text keeps HTML as it is, and document finds a format by its signature', async () => {
    const html = '<!DOCTYPE html><p>One</p><p>Two</p>';
    expect(await readAllRows(load({ 'a.html': html }, { format: { type: 'text' } }))).toMatchObject([{ text: html }]);
    const rows = await readAllRows(load({ download: html }, { format: { type: 'document', split: 'paragraph' } }));
    expect(rows).toMatchObject([{ text: 'One' }, { index: 1, text: 'Two' }]);
  });
});

describe('unreadable input', () => {
  test('an unreadable file is named', async () => {
    await expect(load({ 'a.txt': 'text', 'b.pdf': await createEncryptedPdf() })).rejects.toMatchObject({
      reason: 'EncryptedFile',
      message: expect.stringMatching(/^b\.pdf is encrypted.*unreadableFiles: Skip/),
    });
    await expect(load({ 'a.pdf': '', 'b.pdf': '' }, { format: { unreadableFiles: 'Skip' } })).rejects.toThrow(
      'None of the 2 files',
    );
  });

  test('Skip omits and counts whole files, and a page without a text layer is marked and counted', async () => {
    const stampScan = (page) => drawScan(page).then(() => page.drawText('Fax 1/1', { x: 20, y: 20 }));
    const files = {
      'a.pdf': await createPdf(['Cover letter', drawScan, stampScan]),
      'b.pdf': await createPdf([drawScan, stampScan]),
      'c.pdf': (await createPdf(['Truncated'])).subarray(0, 200),
      'd.png': createImage(8, 8),
      'e.pptx': 'slides',
      'f.txt': 'Last',
    };
    let omissions;
    tables.onOmissions = (value) => (omissions = value);
    const rows = await readAllRows(load(files, { format: { split: 'page', unreadableFiles: 'Skip' } }));
    expect(rows.map(({ text }) => text)).toEqual([
      'Cover letter',
      NO_TEXT_LAYER_MARKER,
      `Fax 1/1\n\n${NO_TEXT_LAYER_MARKER}`,
      'Last',
    ]);
    expect(omissions).toEqual({
      skippedFileCount: 4,
      skippedFiles: [
        { name: 'b.pdf', reason: 'NoTextLayer' },
        { name: 'c.pdf', reason: 'UnreadableFile' },
        { name: 'd.png', reason: 'NoTextLayer' },
        { name: 'e.pptx', reason: 'UnknownFormat' },
      ],
      pagesWithoutText: 2,
    });
  });

  test.each([
    ['DocumentTimeout', { pageTimeoutMs: 1 }],
    ['DocumentTooLarge', { maxMemoryBytes: 200 * 2 ** 20 }],
  ])('a parser over its limit is stopped with %s', async (reason, limits) => {
    // 400 gzip members of 1 MiB each.
    const members = Array(400).fill(gzipSync(Buffer.alloc(2 ** 20)));
    const path = join(createDirectory({ 'a.gz': Buffer.concat(members) }), 'a.gz');
    await using parser = new DocumentParser(limits);
    const request = { file: { path, name: 'a.html.gz' }, kind: 'html', format: format.parse({}), imageDirectory: '' };
    await expect(parser.parse(request, () => {})).rejects.toMatchObject({
      reason,
      message: expect.stringContaining('a.html.gz'),
    });
  });
});

describe('images', () => {
  test('pages and image files become upright cells of a bounded size', async () => {
    const small = createImage(40, 20);
    const jpeg = createImage(400, 200, 'jpeg');
    // An EXIF segment with orientation 6: the image is displayed rotated 90 degrees clockwise.
    const exif = Buffer.from('ffe100224578696600004d4d002a00000008000101120003000000010006000000000000', 'hex');
    const tiffPixels = new Uint8Array(8 * 4 * 4).fill(255);
    const rows = await readAllRows(
      load(
        {
          'a.pdf': await createPdf([drawScan, 'Text']),
          'b.png': small,
          'c.png': createImage(3136, 1000),
          'd.jpg': Buffer.concat([jpeg.subarray(0, 2), exif, jpeg.subarray(2)]),
          'e.png': createCanvas(10, 10).encodeSync('png'),
          'f.tif': new Uint8Array(UTIF.encodeImage(tiffPixels, 8, 4, { t274: [6] })),
          'g.txt': 'Text',
        },
        { format: { split: 'page', images: true } },
      ),
    );
    const [scan, page, unchanged, scaled, rotated, transparent, tiff, text] = rows.map(({ image }) => image);
    expect(rows[0].text).toBe(NO_TEXT_LAYER_MARKER);
    expect(page).toMatchObject({ mediaType: 'image/jpeg', width: 1109, height: 1568 });
    expect(unchanged).toEqual({
      digest: `sha256:${hash('sha256', small)}`,
      mediaType: 'image/png',
      width: 40,
      height: 20,
    });
    expect([scaled, rotated, tiff, text]).toMatchObject([
      { width: 1568, height: 500 },
      { width: 200, height: 400 },
      { width: 4, height: 8 },
      null,
    ]);
    expect(await Promise.all([scan, scaled, rotated, transparent].map(readCornerColors))).toEqual([
      ['red', 'white', 'white', 'white'],
      ['red', 'white', 'white', 'white'],
      ['white', 'red', 'white', 'white'],
      ['white', 'white', 'white', 'white'],
    ]);
  });

  test('a row per file holds a list of pages, and a truncated image is unreadable', async () => {
    const [png, jpeg] = [createImage(900, 900), createImage(900, 900, 'jpeg')];
    const files = {
      'a.pdf': await createPdf(['One', 'Two']),
      'b.png': png.subarray(0, png.length >> 1),
      'c.jpg': jpeg.subarray(0, jpeg.length >> 1),
    };
    expect(await readAllRows(load(files, { format: { images: true, unreadableFiles: 'Skip' } }))).toMatchObject([
      { text: 'One\n\nTwo', image: [{ height: 1568 }, { height: 1568 }] },
    ]);
  });
});

import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { convertHtmlToMarkdown } from './markdown.ts';

test.each([
  ['scripts and styles', '<title>T</title><style>p{}</style><script>track()</script><h1>A</h1><p>b', '# A\n\nb'],
  ['punctuation', '<p>snake_case 2*3 [x] &lt;b&gt; C:\\dir 10<sup>3</sup>', 'snake_case 2*3 [x] <b> C:\\dir 10^3'],
  ['emphasis', '<p><b>Total:</b>5 <i>net</i> <s>6</s>', 'Total:5 net ~~6~~'],
  ['line breaks', '<p>1 Main St<br>Oslo', '1 Main St\nOslo'],
  [
    'a data table',
    '<table><caption>Prices</caption><tr><th>A<th>B<tr><td><p>x<p>y<td>1<br>2<tr><td colspan=2>z</table>',
    'Prices\n\n| A | B |\n| - | - |\n| x y | 1 2 |\n| z | |',
  ],
  ['a layout table', '<table><tr><td><h2>Title</h2><p>One<td>Two</table>', '## Title\n\nOne\n\nTwo'],
  [
    'form values',
    '<p>A <input value=1 disabled> B <input placeholder=hint> C <input type=checkbox checked> <input type=hidden value=s>' +
      '<p>D <select><option>no<option value=y selected>yes</select><p><textarea>typed</textarea>',
    'A 1 B  C [x]\n\nD yes\n\ntyped',
  ],
  [
    'links and images',
    '<a href="https://example.com/">site</a> <a href="#top">top</a> <img src="data:image/png;base64,AAAA" alt=Logo>',
    '[site](https://example.com/) top [Image: Logo]',
  ],
])('converts %s', (_name, html, expected) => {
  expect(convertHtmlToMarkdown(html)).toBe(expected);
});

test('keeps every word, in order, under any nesting of elements', async () => {
  const wrappers = [
    '<p>$</p>',
    '<div>$</div>',
    '<b>$</b>',
    '<h2>$</h2>',
    '<ul><li>$</li></ul>',
    '<table><tr><td>$</td></tr></table>',
    '<blockquote>$</blockquote>',
    '<dl><dt>$</dt></dl>',
    '<a href="/">$</a>',
    '<pre>$</pre>',
    '<details>$</details>',
    '<custom-tag>$</custom-tag>',
  ];
  const { node } = fc.letrec((tie) => ({
    node: fc.oneof(
      { maxDepth: 4 },
      fc.constant(' @ '),
      fc
        .tuple(fc.constantFrom(...wrappers), fc.array(tie('node'), { minLength: 1, maxLength: 3 }))
        .map(([wrapper, children]) => wrapper.replace('$', children.join(''))),
    ),
  }));
  await fc.assert(
    fc.property(node, (skeleton) => {
      let wordCount = 0;
      const html = skeleton.replaceAll('@', () => `word${wordCount++}`);
      expect(convertHtmlToMarkdown(html).match(/word\d+/g)).toEqual(html.match(/word\d+/g));
    }),
    { seed: 1, numRuns: 200 },
  );
});
